"""The records that one report shows: those of a run, of an evaluation on its own, or of all a schedule's runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.files import read_json
from seatrial.reporting.summaries import SeriesSummary, summarize_series
from seatrial.runs.folder import SIDE_RUNS, RunFolder
from seatrial.runs.reading import MetricsRecord, find_run, settings


@dataclass(frozen=True)
class RunRecords:
    """One run's settings and metrics. The records have the run's own step numbers."""

    folder: RunFolder
    config: Mapping[str, Any]
    steps: list[dict[str, Any]]
    evals: list[dict[str, Any]]
    number: int | None = None
    """The run's place in its series, from 1. None outside a series."""
    steps_before: int = 0
    """The steps of the series' earlier runs. The report counts steps through the whole series."""

    @classmethod
    def read(cls, folder: RunFolder, number: int | None = None, steps_before: int = 0) -> "RunRecords":
        return cls(folder, settings(folder), folder.steps(), folder.evals(), number, steps_before)

    def key(self, name: str) -> str:
        """Makes the id of an episode or a group unique in the report."""
        if self.number is None:
            return name
        return f"run{self.number}/{name}"

    def step_name(self, step: int) -> str:
        if self.number is None:
            return f"step {step}"
        return f"step {step} of run {self.number}"


@dataclass(frozen=True)
class History:
    """The runs of a report, oldest first."""

    path: Path
    """The folder that the report is written into."""
    runs: list[RunRecords]
    series: SeriesSummary | None = None

    @property
    def name(self) -> str:
        if self.series:
            return self.path.resolve().parent.name
        return self.path.resolve().name

    @property
    def latest(self) -> RunRecords:
        return self.runs[-1]

    @property
    def latest_trained(self) -> RunRecords:
        """The newest run that has a step, or else the newest run."""
        return next((run for run in reversed(self.runs) if run.steps), self.latest)

    @property
    def is_evaluation(self) -> bool:
        """Whether this is the folder of `seatrial eval`."""
        is_side_evaluation = self.path.parent.name == SIDE_RUNS and self.path.name.endswith("-eval")
        return is_side_evaluation or (self.path / "evaluation.json").exists()

    def scored_subject(self) -> Mapping[str, Any]:
        """The `model`, `checkpoint`, `endpoint` and `split` of an evaluation on its own, as far as it records them."""
        file = self.path / "evaluation.json"
        if not file.exists():
            return {}
        return dict(read_json(file))

    def steps(self) -> list[MetricsRecord]:
        """Every run's steps, numbered through the series."""
        return [_renumbered(step, run) for run in self.runs for step in run.steps]

    def evals(self) -> list[MetricsRecord]:
        """Every run's evaluations, numbered through the series."""
        return [_renumbered(evaluation, run) for run in self.runs for evaluation in run.evals]

    def scored_evals(self) -> list[tuple[RunRecords, MetricsRecord]]:
        """The evaluations that have a score, each with its run."""
        return [(run, each) for run in self.runs for each in run.evals if each.get("avg_score") is not None]


def read_history(path: Path) -> History:
    """A folder that is no run itself stands for its schedule's series, or else for its last check or evaluation."""
    path = path.expanduser().absolute()
    series = None
    if not RunFolder(path).exists:
        series = summarize_series(path)
    runs: list[RunRecords] = []
    steps_before = 0
    for number, summary in enumerate(series.runs if series else (), 1):
        if summary.state != "unreadable":
            runs.append(RunRecords.read(RunFolder(summary.path), number, steps_before))
            steps_before += summary.steps
    if series and runs:
        return History(series.series.path, runs, series)
    folder = find_run(path)
    return History(folder.path, [RunRecords.read(folder)])


def _renumbered(record: MetricsRecord, run: RunRecords) -> MetricsRecord:
    return {**record, "step": run.steps_before + record["step"]}
