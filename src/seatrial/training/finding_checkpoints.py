"""Finds the checkpoint that `--checkpoint` names."""

import logging
from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.base.paths import describe_missing, display_path
from seatrial.runs.best_checkpoint import OPTIMISTIC, best_checkpoint
from seatrial.runs.folder import RunFolder
from seatrial.runs.manifests import MANIFEST
from seatrial.runs.schedules.series import Series

logger = logging.getLogger(__name__)


def find_checkpoint(run_dir: Path, name: str) -> tuple[Path, int]:
    """Returns a checkpoint's folder and its step. `name` is a folder, a step of the run, `latest` or `best`."""
    if names_step(name):
        run, step = find_step(run_dir, name)
        if name == "best":
            logger.info("%s", describe_best(run_dir, run))
        return checkpoint_folder(run, step), step
    path = Path(name).expanduser().absolute()
    if not path.exists():
        raise SetupError(f"--checkpoint: {describe_missing(path)}")
    if not (path / MANIFEST).exists():
        raise SetupError(
            f"--checkpoint: {display_path(path)} is no checkpoint. To score a saved model, set model.name to it."
        )
    number = path.name.removeprefix("step-")
    if number.isdecimal():
        return path, int(number)
    return path, 0


def names_step(name: str) -> bool:
    """Whether a value of `--checkpoint` names a step of a run, and not a folder."""
    return name in ("latest", "best") or name.isdecimal()


def find_step(run_dir: Path, name: str) -> tuple[RunFolder, int]:
    """Returns the run and the step that a number, `latest` or `best` means. The step may have no checkpoint.

    In a schedule's folder, `best` means the last checkpoint of the best run, and the others mean the newest run.
    """
    series = Series(run_dir)
    if name == "best":
        return _best(run_dir, series)
    own = RunFolder(run_dir)
    run = next((each for each in (own, *reversed(series.runs())) if each.checkpoints()), own)
    if name == "latest":
        return run, _latest_step(run)
    return run, int(name)


def checkpoint_folder(run: RunFolder, step: int) -> Path:
    """The folder of a step's checkpoint. Step 0 has one if the run had a warm start or continues another."""
    if step in run.checkpoints():
        return run.checkpoint_path(step)
    first = run.inherited if run.exists and run.origin() else run.warm_start
    if step == 0 and first.exists():
        return first
    problem = _describe_checkpoints(run)
    if step == 0:
        problem += " Step 0 is model.name itself."
    raise SetupError(problem)


def describe_best(run_dir: Path, run: RunFolder) -> str:
    """What the user should know of the choice that `best` has made. `run` is the one that `find_step` returned."""
    best = best_checkpoint(run)
    if best and run.path == run_dir:
        return best.sentence()
    return f"The schedule's best model is that of the run {run.path.name}. {OPTIMISTIC}"


def _best(run_dir: Path, series: Series) -> tuple[RunFolder, int]:
    marked = series.best()
    if marked:
        run = RunFolder(series.path / marked["run"])
        return run, _latest_step(run)
    run = RunFolder(run_dir)
    if series.runs() and not run.exists:
        raise SetupError(f"--checkpoint: no scheduled run in {display_path(run_dir)} has been marked as the best.")
    best = best_checkpoint(run)
    if best is None:
        raise SetupError(f"{_describe_checkpoints(run)} None has a held-out score, so none is the best.")
    return run, best.step


def _latest_step(run: RunFolder) -> int:
    steps = run.checkpoints()
    if not steps:
        raise SetupError(_describe_checkpoints(run))
    return steps[-1]


def _describe_checkpoints(run: RunFolder) -> str:
    return f"--checkpoint: {display_path(run.path)} has checkpoints of these steps: {run.checkpoints() or 'none'}."
