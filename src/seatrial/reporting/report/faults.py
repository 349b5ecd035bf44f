"""Collects every error and retry of a report, with its cause."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.reporting.report.episodes.groups import TaskGroup
from seatrial.runs.reading import EpisodeSummary, MetricsRecord, tally

_STALE = "stale"
_STALE_DETAIL = "Its weights were older than trainer.max_staleness allows."


@dataclass(frozen=True, eq=False)
class FailedAttempt:
    """An attempt at a rollout that gave no reward to train on or to score."""

    group: TaskGroup
    episode: EpisodeSummary
    was_retried: bool

    @property
    def cause(self) -> str:
        """A graded attempt is retried only if it has gone stale."""
        if self.episode.outcome.reward is not None:
            return _STALE
        return self.episode.outcome.cause or "unknown"

    @property
    def detail(self) -> str:
        if self.episode.outcome.reward is not None:
            return _STALE_DETAIL
        return self.episode.outcome.detail.strip()


@dataclass(frozen=True)
class CauseCount:
    """How often one cause made an attempt fail."""

    cause: str
    errored: int
    """The rollouts that ended with it."""
    retried: int
    """The attempts that were tried again after it."""
    latest_detail: str


def failed_attempts(groups: Sequence[TaskGroup]) -> list[FailedAttempt]:
    """Oldest first."""
    return [FailedAttempt(group, each, each in group.retried) for group in groups for each in group.failed_attempts]


def count_causes(failures: Sequence[FailedAttempt], records: Sequence[MetricsRecord]) -> list[CauseCount]:
    """The commonest cause comes first. The metrics' counts stand in where episodes' files have been deleted."""
    errored = Counter(each.cause for each in failures if not each.was_retried) | tally(records, "errors")
    retried = Counter(each.cause for each in failures if each.was_retried) | tally(records, "retries")
    details = {each.cause: each.detail for each in failures}
    causes = [cause for cause, _ in (errored + retried).most_common()]
    return [CauseCount(cause, errored[cause], retried[cause], details.get(cause, "")) for cause in causes]


def count_endings(groups: Sequence[TaskGroup], records: Sequence[MetricsRecord]) -> Counter[str]:
    """How each rollout's last attempt ended. Those of an unfinished step or evaluation count too."""
    endings: Counter[str] = Counter(each.outcome.ending for group in groups for each in group.members)
    return endings | tally(records, "endings")
