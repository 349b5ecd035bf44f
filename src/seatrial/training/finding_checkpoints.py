"""Finds the checkpoint that `--checkpoint` names."""

from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.base.paths import describe_missing, display_path
from seatrial.runs.folder import RunFolder
from seatrial.runs.manifests import MANIFEST
from seatrial.runs.schedules.series import Series


def find_checkpoint(run_dir: Path, name: str) -> tuple[Path, int]:
    """Returns a checkpoint's folder and its step. `name` is a folder, a step of the run, `latest` or `best`."""
    if name in ("latest", "best") or name.isdecimal():
        return _checkpoint_of_run(run_dir, name)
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


def _checkpoint_of_run(run_dir: Path, name: str) -> tuple[Path, int]:
    folder = _best_run(run_dir) if name == "best" else _latest_trained_run(run_dir)
    steps = folder.checkpoints()
    step = int(name) if name.isdecimal() else max(steps, default=0)
    if step not in steps:
        raise SetupError(
            f"--checkpoint: {display_path(folder.path)} has checkpoints of these steps: {steps or 'none'}."
        )
    return folder.checkpoint_path(step), step


def _latest_trained_run(run_dir: Path) -> RunFolder:
    """The run in `run_dir` if it has a checkpoint, or else the newest scheduled run in there that has one."""
    own = RunFolder(run_dir)
    for folder in (own, *reversed(Series(run_dir).runs())):
        if folder.checkpoints():
            return folder
    return own


def _best_run(run_dir: Path) -> RunFolder:
    series = Series(run_dir)
    best = series.best()
    if best is None:
        raise SetupError(f"--checkpoint: no scheduled run in {display_path(run_dir)} has been marked as the best.")
    return RunFolder(series.path / best["run"])
