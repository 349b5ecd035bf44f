"""Turns an episode into text for the report: what each prompt adds to an earlier turn, then what was sampled."""

import os
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from seatrial.reporting.report.episodes.groups import TaskGroup
from seatrial.reporting.report.templates import escape_invisible
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import EpisodeSummary
from seatrial.trainer.turns import TextTurn, Turn, count_sampled, link_turns

EPISODE_TOKENS = 8000
"""The most tokens that the report shows of one episode."""
EPISODE_TURNS = 100
"""The most turns that the report shows of one episode: half from its start, and half from its end."""
VERIFIER_CHARACTERS = 3000
"""The most that the report shows of a verifier's output. It shows the end, where test runners put their summary."""
_TURNS_SEARCHED = 4
_CHARACTERS_PER_TOKEN = 4
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_VERIFIER_OUTPUTS = ("verifier/test-stdout.txt", "steps/*/verifier/test-stdout.txt")


class EpisodeReader:
    """Reads what the page shows of one run's episodes."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._decoder = TokenDecoder(folder)
        self.bytes_read = 0

    def read(self, group: TaskGroup, summary: EpisodeSummary) -> dict[str, Any] | None:
        """Returns None if the episode's file is damaged, or has gone since it was listed."""
        try:
            self.bytes_read += (self._folder.path / "episodes" / f"{summary.id}.json").stat().st_size
            episode = self._folder.episode(summary.id)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        outcome = episode.outcome
        is_text = any(isinstance(turn, TextTurn) for turn in episode.turns)
        return {
            "turns": _text_transcript(episode.turns) if is_text else transcript(episode.turns, self._decoder),
            "turnCount": len(episode.turns),
            "tokens": count_sampled(episode.turns),
            "showsIds": not is_text and self._decoder.tokenizer is None,
            "seconds": episode.seconds,
            "ending": escape_invisible(outcome.cause or outcome.ending),
            "detail": escape_invisible(outcome.detail)[-VERIFIER_CHARACTERS:],
            "touched": escape_invisible(", ".join(outcome.touched_tests)),
            "parts": [(escape_invisible(name), value) for name, value in outcome.rewards.items()],
            "verifier": _verifier_output(self._folder.trials / summary.id),
            "advantage": group.advantage(summary),
            "idle": group.idle_reason(summary),
        }


def _verifier_output(trial: Path) -> str | None:
    """Returns the end of what the verifier printed, or None if the trial's folder has been pruned.

    The sandbox made these files, so a link among them could name any file of this machine, and is not followed.
    """
    if not trial.is_dir():
        return None
    texts = []
    for log in (log for pattern in _VERIFIER_OUTPUTS for log in sorted(trial.glob(pattern))):
        if log.is_file() and log.resolve().is_relative_to(trial.resolve()) and os.access(log, os.R_OK):
            with log.open("rb") as file:
                file.seek(max(0, log.stat().st_size - 8 * VERIFIER_CHARACTERS))
                texts.append(file.read(8 * VERIFIER_CHARACTERS).decode(errors="replace"))
    text = escape_invisible(_COLOUR_CODE.sub("", "".join(texts)).replace("\r\n", "\n").strip())
    if len(text) > VERIFIER_CHARACTERS:
        return f"[...]{text[-VERIFIER_CHARACTERS:]}"
    return text


class TokenDecoder:
    """Decodes tokens with the run's tokenizer. Shows ids if the run has none, or the tokenizer lacks a token."""

    def __init__(self, folder: RunFolder) -> None:
        self.tokenizer = _read_tokenizer(folder)

    def text(self, tokens: Sequence[int], before: Sequence[int] = ()) -> str:
        """Returns the text of `tokens`, as they read when they follow the tokens `before`."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            return " ".join(map(str, tokens)) + " "
        unknown = {token for token in set(tokens) if tokenizer.id_to_token(token) is None}
        parts: list[str] = []
        for is_unknown, run in groupby(tokens, unknown.__contains__):
            if is_unknown:
                parts.extend(f"<token {token}>" for token in run)
            else:
                parts.append(_decode(tokenizer, list(run), before))
        return escape_invisible("".join(parts))


def _read_tokenizer(folder: RunFolder) -> Tokenizer | None:
    for path in (folder.tokenizer, folder.model / "tokenizer.json"):
        try:
            return Tokenizer.from_file(str(path))
        except Exception:  # The library raises nothing narrower.
            continue
    return None


def _decode(tokenizer: Tokenizer, tokens: list[int], before: Sequence[int]) -> str:
    """Decodes `tokens` after `before`, and removes the text of `before`. Some decoders drop a text's leading space."""
    lead: str = tokenizer.decode(list(before), skip_special_tokens=False)
    whole: str = tokenizer.decode([*before, *tokens], skip_special_tokens=False)
    if whole.startswith(lead):
        return whole.removeprefix(lead)
    return _decode(tokenizer, tokens, ())


def transcript(turns: Sequence[Turn], decoder: TokenDecoder) -> list[dict[str, Any]]:
    """Returns the turns in the form in which the page draws them."""
    turns = link_turns(turns)
    kept = _kept_turns(len(turns))
    origins = {index: _origin(turns, index) for index in kept}
    lengths = [turns[index].prompt_length - shared for index, (_, shared) in origins.items()]
    lengths += [turns[index].sampled_length for index in kept]
    limit = _length_limit(lengths, EPISODE_TOKENS)
    shown = []
    for index, (parent, shared) in origins.items():
        turn = turns[index]
        branch = None
        if index > 0 and (parent != index - 1 or shared != turns[parent].length):
            branch = {"turn": parent + 1, "tokens": shared}
        shown.append(
            {
                "number": index + 1,
                "branch": branch,
                "context": _excerpt(turn.path, shared, turn.prompt_length, limit, decoder),
                "sampled": _excerpt(turn.path, turn.prompt_length, turn.length, limit, decoder),
                "tokens": turn.sampled_length,
                "cut": turn.finish_reason == "length",
                "given": not turn.was_sampled,
            }
        )
    return shown


def _text_transcript(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """Returns the turns of a served model, which have text and no token ids."""
    kept = {index: turn for index in _kept_turns(len(turns)) if isinstance(turn := turns[index], TextTurn)}
    lengths = [len(text) for turn in kept.values() for text in (turn.text.context, turn.text.reply)]
    limit = _length_limit(lengths, EPISODE_TOKENS * _CHARACTERS_PER_TOKEN)
    return [
        {
            "number": index + 1,
            "branch": {"turn": index, "tokens": 0} if turn.text.is_new_history else None,
            "context": _text_excerpt(turn.text.context, limit),
            "sampled": _text_excerpt(turn.text.reply, limit),
            "tokens": turn.sampled_length,
            "cut": turn.finish_reason == "length",
            "unit": "character",
        }
        for index, turn in kept.items()
    ]


def _text_excerpt(text: str, limit: int) -> list[str | int]:
    """Returns the text. Past `limit`: its head, the number of characters left out, and its tail."""
    shown = escape_invisible(text)
    if len(text) <= limit:
        return [shown] if shown else []
    half = limit // 2
    return [shown[:half], len(shown) - 2 * half, shown[len(shown) - half :]]


def _kept_turns(count: int) -> list[int]:
    half = EPISODE_TURNS // 2
    return [index for index in range(count) if index < half or index >= count - half]


def _origin(turns: Sequence[Turn], index: int) -> tuple[int, int]:
    """Returns the recent turn that shares most with this turn's prompt, and how many tokens. The latest wins a tie."""
    if index == 0:
        return 0, 0
    prompt = turns[index].path.prefix(turns[index].prompt_length)
    previous = turns[index - 1]
    if previous.path.shared_length(prompt) == previous.length:
        return index - 1, previous.length
    recent = range(max(0, index - _TURNS_SEARCHED), index)
    shared, parent = max((turns[earlier].path.shared_length(prompt), earlier) for earlier in recent)
    return parent, shared


def _length_limit(lengths: Sequence[int], budget: int) -> int:
    """Returns the length to which the longest parts must be cut, so that all parts together fit the budget."""
    for done, length in enumerate(sorted(lengths)):
        share = budget // (len(lengths) - done)
        if length > share:
            return share
        budget -= length
    return max(lengths, default=0)


def _excerpt(tokens: Sequence[int], start: int, stop: int, limit: int, decoder: TokenDecoder) -> list[str | int]:
    """Returns the text of `tokens[start:stop]`. Past `limit`: its head, the number of tokens left out, and its tail."""

    def text(first: int, end: int) -> str:
        return decoder.text(tokens[first:end], before=tokens[max(0, first - 1) : first])

    if start == stop:
        return []
    if stop - start <= limit:
        return [text(start, stop)]
    head_end = start + limit // 2
    tail_start = stop - (limit - limit // 2)
    return [text(start, head_end), tail_start - head_end, text(tail_start, stop)]
