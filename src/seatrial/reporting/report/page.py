"""Writes a report: one self-contained HTML page, with the reward graph beside it as an SVG file."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from seatrial.base.errors import SetupError, did_you_mean, first_line
from seatrial.base.files import write_text
from seatrial.base.paths import display_path
from seatrial.reporting.report import faults
from seatrial.reporting.report.charts import panels, sources
from seatrial.reporting.report.charts.graph import reward_plot, reward_svg
from seatrial.reporting.report.diagnosis import diagnose_records
from seatrial.reporting.report.diagnosis.advice import with_commands
from seatrial.reporting.report.episodes import selection
from seatrial.reporting.report.episodes.groups import TaskGroup, groups_of
from seatrial.reporting.report.episodes.index import EpisodeIndex
from seatrial.reporting.report.episodes.page_data import page_data
from seatrial.reporting.report.episodes.tasks import FILTERS, TaskResult, task_results
from seatrial.reporting.report.history import History, read_history
from seatrial.reporting.report.opening import TONES, evaluation_rows, opening
from seatrial.reporting.report.templates import escape_invisible, render
from seatrial.reporting.report.time_spent import time_spent
from seatrial.reporting.trends import moving_mean, moving_mean_window
from seatrial.runs.best_checkpoint import OPTIMISTIC, best_checkpoint
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import series, total
from seatrial.runs.records import VERIFIER_CAUSES, TaskSplit

_MOST_FLAGGED_ROWS = 50


def write_report(run_dir: Path, tasks: Sequence[str] = (), *, text_bytes: int = selection.MOST_BYTES) -> Path:
    """Writes `reward_graph.svg` and `report.html`, and returns the page's path. It is safe to call during a run.

    The page holds the episodes of the named `tasks` first. `text_bytes` lowers the limit on all its episodes' size.

    A schedule's report goes into its `scheduled` folder. If `run_dir` holds only checks and evaluations, the files go
    into the latest one's own folder. Files in `run_dir` itself would keep a training run from starting there.
    """
    try:
        history = read_history(run_dir)
        values = _heading(history) | _scores(history) | _metrics(history) | _episodes(history, tasks, text_bytes)
        page = render("page.html", **values)
    except (json.JSONDecodeError, UnicodeDecodeError, OSError) as error:
        raise SetupError(f"{display_path(run_dir)} has a record that cannot be read: {first_line(error)}") from None
    target = RunFolder(history.path)
    _write(target.graph, reward_svg(history))
    _write(target.report, page)
    return target.report


def _heading(history: History) -> dict[str, Any]:
    """Returns the template variables that say what the report is of."""
    latest = history.latest
    return {
        "history": history,
        "state": latest.folder.state(),
        "failure": latest.folder.header().get("error"),
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "config": latest.config,
        "settings": {key: json.dumps(value, ensure_ascii=False) for key, value in latest.config.items()},
        "subject": history.scored_subject(),
    }


def _scores(history: History) -> dict[str, Any]:
    """Returns the template variables for the opening, the tiles, the graph, the best model and the diagnosis."""
    steps = history.steps()
    rewards = series(steps, "mean_reward")
    plot = reward_plot(history)
    evaluations = evaluation_rows(history)
    trained = history.latest_trained
    diagnosis = diagnose_records(trained.steps, trained.evals, trained.config)
    return {
        "opening": opening(history, evaluations),
        "evaluations": evaluations,
        "tones": TONES,
        "steps": steps,
        "means": [mean for _, mean in moving_mean(rewards)],
        "window": moving_mean_window(len(rewards)),
        "plot": plot,
        "tooltips": panels.reward_tooltips(plot, steps),
        "best_checkpoint": None if history.series else best_checkpoint(trained.folder),
        "optimistic": OPTIMISTIC,
        "folder": shlex.quote(str(history.path.parent if history.series else history.path)),
        "diagnosis": diagnosis,
        "advice": with_commands(trained.folder, diagnosis.causes) if diagnosis else [],
    }


def _metrics(history: History) -> dict[str, Any]:
    """Returns the template variables for the time, the tokens, the sources and the charts of metrics."""
    steps = history.steps()
    time = time_spent(history)
    return {
        "time": time,
        "time_bars": panels.bars(time.seconds),
        "tokens": {kind: total(steps, f"tokens_{kind}") for kind in ("sampled", "trained", "computed", "in_rows")},
        "sources": sources.source_rows(steps, history.evals()),
        "metrics": panels.metric_panels(steps),
    }


def _episodes(history: History, wanted_names: Sequence[str], text_bytes: int) -> dict[str, Any]:
    """Returns the template variables for the tasks, the errors and the episodes."""
    groups: list[TaskGroup] = []
    unreadable: list[str] = []
    split = TaskSplit((), ())
    for run in history.runs:
        split = run.folder.tasks() or split
        indexed = EpisodeIndex(run.folder).read()
        groups += groups_of(run, indexed.summaries, split)
        unreadable += map(run.key, indexed.unreadable)
    tasks = task_results(history, groups, split)
    wanted = _tasks_named(wanted_names, tasks)
    embedded = selection.embedded_episodes(tasks, groups, wanted, text_bytes)

    records = [*history.steps(), *history.evals()]
    failures = faults.failed_attempts(groups)
    causes = faults.count_causes(failures, records)
    flagged = [(group, each) for group in groups for each in group.graded if each.outcome.is_flagged]
    tag_counts = Counter(tag for task in tasks for tag in task.tags)
    return {
        "data": page_data(tasks, groups, failures, wanted, embedded.keys()),
        "embedded": embedded,
        "filters": {tag: (title, tag_counts[tag]) for tag, title in FILTERS.items()},
        "examples": {tag: [task for task in tasks if tag in task.tags][:3] for tag in FILTERS},
        "is_compared": any(task.change is not None for task in tasks),
        "undrawn": len({task.name for task in split.train} - {group.task for group in groups}),
        "unreadable": unreadable,
        "endings": panels.bars(faults.count_endings(groups, records)),
        "causes": causes,
        "verifiers": {
            "graded": total(records, "broke_verifier"),
            "errored": sum(each.errored for each in causes if each.cause in VERIFIER_CAUSES),
        },
        "flagged_count": len(flagged),
        "flagged": flagged[-_MOST_FLAGGED_ROWS:],
    }


def _tasks_named(names: Sequence[str], tasks: Sequence[TaskResult]) -> list[TaskResult]:
    """A name may be given as the page shows it, with its invisible characters escaped."""
    found = []
    for name in names:
        own = [task for task in tasks if name in (task.name, escape_invisible(task.name))]
        if not own:
            hint = did_you_mean(name, [task.name for task in tasks])
            raise SetupError(f"--task: no task named {name} has an episode.{hint}")
        found += own
    return found


def _write(path: Path, text: str) -> None:
    try:
        write_text(path, text, sync=False)
    except OSError as error:
        raise SetupError(f"{display_path(path)} cannot be written: {error.strerror}.") from None
