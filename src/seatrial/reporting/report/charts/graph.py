"""Draws the reward graph, both for the report page and as a standalone SVG image."""

from dataclasses import replace

from seatrial.reporting.report.charts.plots import EvalPoint, Plot, downsample, make_plot
from seatrial.reporting.report.history import History, RunRecords
from seatrial.reporting.report.templates import render
from seatrial.reporting.trends import moving_mean, moving_mean_window
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import series

_MAX_POINTS = 500


def reward_graph(folder: RunFolder) -> str:
    """Returns the run's reward graph as SVG text."""
    return reward_svg(History(folder.path, [RunRecords.read(folder)]))


def reward_svg(history: History) -> str:
    """Returns the reward graph as SVG text. It is transparent, and readable on white and on black."""
    window = moving_mean_window(len(series(history.steps(), "mean_reward")))
    return render("graph.html", plot=reward_plot(history), window=window)


def reward_plot(history: History) -> Plot | None:
    """Plots each step's reward, its moving mean and the evaluations' scores. Returns None if there is no reward yet."""
    rewards = series(history.steps(), "mean_reward")
    scores = [
        EvalPoint(record["step"], record["avg_score"], record.get("standard_error") or 0)
        for record in history.evals()
        if record.get("avg_score") is not None
    ]
    if not rewards and not scores:
        return None
    plot = make_plot(downsample(moving_mean(rewards), _MAX_POINTS), downsample(rewards, _MAX_POINTS), scores)
    run_starts = [(run.steps_before, run.number) for run in history.runs if run.number and run.steps]
    return replace(plot, run_starts=run_starts)
