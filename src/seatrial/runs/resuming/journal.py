"""The turns of the rollouts that have no graded episode yet, in the run folder's `turns/`.

A rollout has one file for all its attempts, and the file is only ever appended to. Each entry begins a new line and
carries its own checksum. So an entry that a kill or a full disk has torn is skipped, and harms none that follow it.
"""

import json
import re
import zlib
from base64 import b64decode, b64encode
from dataclasses import dataclass
from pathlib import Path

from seatrial.base.paths import diagnose_full_disk
from seatrial.trainer.turns import FinishReason, Routing, Tokens

JOURNALS = "turns"


@dataclass(frozen=True)
class JournalEntry:
    """One sampled turn. It holds only the tokens that no earlier entry has."""

    id: str
    """A digest of the turn's whole prompt and its sampled tokens."""
    parent: str | None
    """The id of the entry whose first `shared` tokens begin this turn's prompt."""
    shared: int
    prompt: Tokens
    """The rest of the prompt."""
    sampled: Tokens
    logprobs: tuple[float, ...] | None
    finish_reason: FinishReason
    version: int
    stop_strings: tuple[str, ...]
    routing: tuple[Routing, ...] = ()
    """The experts that the sampler reported with this turn."""


def encode_entry(entry: JournalEntry, conditions: str) -> bytes:
    """Returns the entry's line in a journal with these `conditions`. It touches no file, so a worker can call it."""
    routing = [vars(piece) | {"data": b64encode(piece.data).decode()} for piece in entry.routing]
    values = vars(entry) | {"routing": routing, "conditions": conditions}
    text = json.dumps(values, separators=(",", ":")).encode()
    return b"\n" + _checksum(text) + b" " + text


class TurnJournal:
    """The file of one rollout's turns.

    `conditions` is a digest of what must stay the same for a turn to be used again, such as the task's files.
    """

    def __init__(self, run_dir: Path, rollout: str, conditions: str) -> None:
        self.conditions = conditions
        self._file = run_dir / JOURNALS / f"{rollout}.log"

    def read(self) -> tuple[JournalEntry, ...]:
        """Returns the intact entries that were sampled under today's conditions, oldest first."""
        if not self._file.exists():
            return ()
        entries = []
        for line in self._file.read_bytes().split(b"\n"):
            checksum, _, text = line.partition(b" ")
            if checksum != _checksum(text):
                continue
            values = json.loads(text)
            if values.pop("conditions") != self.conditions:
                continue
            values["routing"] = [Routing(**piece | {"data": b64decode(piece["data"])}) for piece in values["routing"]]
            lists = {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
            entries.append(JournalEntry(**values | lists))
        return tuple(entries)

    async def append(self, entry: JournalEntry) -> None:
        await self.append_encoded(encode_entry(entry, self.conditions))

    async def append_encoded(self, line: bytes) -> None:
        """Adds an entry, which then survives a kill. Raises a `DiskFullError` if there is no room for it.

        It does not wait for the disk, and so needs no thread. If the machine crashes, the last entries may be lost.
        """
        try:
            if not self._file.exists():
                self._file.parent.mkdir(exist_ok=True)
            with self._file.open("ab") as file:
                file.write(line)
        except OSError as error:
            disk_error = diagnose_full_disk(error=error)
            if disk_error:
                raise disk_error from error
            raise

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)


def journaled_rollouts(run_dir: Path) -> list[str]:
    """Returns the names of the rollouts that have a journal."""
    return sorted(file.stem for file in (run_dir / JOURNALS).glob("*.log"))


def describe_journals(run_dir: Path) -> str | None:
    """Returns a line for the log of a resume, or None if no rollout has recorded turns."""
    rollouts = journaled_rollouts(run_dir)
    if not rollouts:
        return None
    turns = sum((run_dir / JOURNALS / f"{rollout}.log").read_bytes().count(b"\n") for rollout in rollouts)
    return (
        f"Unfinished rollouts: {len(rollouts)}, with {turns} recorded turns. "
        "Their commands run again, and each turn is reused if its prompt is the same."
    )


def prune_journals(run_dir: Path, first_kept_draw: int) -> None:
    """Removes the journals of evaluations and of earlier draws. Their rollouts errored, or were never needed."""
    for rollout in journaled_rollouts(run_dir):
        draw = re.match(r"d(\d+)-", rollout)
        if draw is None or int(draw[1]) < first_kept_draw:
            (run_dir / JOURNALS / f"{rollout}.log").unlink(missing_ok=True)


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text, 1)  # From 1, so that eight zeros are not the checksum of an empty entry.
