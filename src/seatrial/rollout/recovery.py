"""Decides which of a rollout's recorded turns still hold."""

import hashlib

from seatrial.config import Config
from seatrial.rollout.attempts import Rollout
from seatrial.runs.folder import RunFolder
from seatrial.runs.resuming.journal import TurnJournal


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
