"""Decides which of a rollout's recorded turns still hold, and keeps its prompts the same from day to day."""

import hashlib
from dataclasses import replace
from datetime import datetime

from seatrial.config import Config
from seatrial.rollout.attempts import Rollout
from seatrial.runs.folder import RunFolder
from seatrial.runs.resuming.journal import TurnJournal
from seatrial.trainer.tokenizer import TokenizerSpec


def open_journal(folder: RunFolder, config: Config, rollout: Rollout) -> TurnJournal:
    """Returns the rollout's journal. It ignores turns of a task that was repaired since, or of other settings."""
    settings = config.rollout
    conditions = (
        rollout.task.digest,
        rollout.seed,
        rollout.temperature,
        settings.max_tokens,
        settings.max_context,
        folder.origin(),
    )
    return TurnJournal(folder.path, rollout.name, hashlib.sha256(repr(conditions).encode()).hexdigest()[:16])


def at_run_date(tokenizer: TokenizerSpec, folder: RunFolder) -> TokenizerSpec:
    """Gives the chat template the time at which the run was created, whenever it asks for the time.

    Many templates write today's date into the system prompt. After midnight, no recorded prompt would come up again.
    """
    created = datetime.fromisoformat(folder.header()["created"])
    return replace(tokenizer, now=created)
