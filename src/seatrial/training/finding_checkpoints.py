"""Finds the checkpoint that `--checkpoint` names."""

import logging
import shlex
from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.base.paths import describe_missing, display_path
from seatrial.config import Config
from seatrial.config.resuming import StoredSettings, config_name_of
from seatrial.runs.best_checkpoint import OPTIMISTIC, best_checkpoint
from seatrial.runs.folder import RunFolder
from seatrial.runs.manifests import MANIFEST
from seatrial.runs.schedules.series import Series

logger = logging.getLogger(__name__)


def find_checkpoint(run_dir: Path, name: str) -> tuple[Path, int]:
    """Returns a checkpoint's folder and its step. `name` is a folder, a step of the run, `latest` or `best`."""
    if names_step(name):
        _require_run(run_dir)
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


def check_settings_fit(config: Config, trained_run: Path) -> None:
    """A checkpoint holds only the trained weights. On another base or LoRA scale, it loads and is another model."""
    stored = StoredSettings.of(trained_run)
    if stored is None:
        return
    changes = stored.changes(config)
    lora = {key: old for key, (old, _) in changes.items() if key in ("trainer.lora.rank", "trainer.lora.alpha")}
    if lora and stored.as_of_now()["trainer.lora.rank"]:
        settings = " ".join(f"{key}={value}" for key, value in lora.items())
        raise SetupError(f"--checkpoint: {display_path(trained_run)} trained another LoRA. To score it, add {settings}")
    for key in ("model.name", "model.revision"):
        if key in changes:  # It may be a copy of the same model, so this is no error.
            logger.warning(
                "The checkpoint's run has %s=%s, and this config has %s. The score holds only if the two are the same.",
                key,
                *changes[key],
            )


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


def _require_run(run_dir: Path) -> None:
    """A config without `run.dir` means another folder as soon as one of its settings is overridden."""
    if _has_run(run_dir):
        return
    problem = f"--checkpoint: the config means the folder {display_path(run_dir)}, which holds no run."
    name = config_name_of(run_dir)
    of_same_config = [each for each in run_dir.parent.glob("*") if name and config_name_of(each) == name]
    others = sorted(filter(_has_run, of_same_config))
    if not others:
        raise SetupError(f"{problem} Set run.dir to the run's folder, which `seatrial list` shows.")
    choices = " or ".join(f"run.dir={shlex.quote(display_path(each))}" for each in others)
    raise SetupError(f"{problem} For a run that it made with other settings, add {choices}")


def _has_run(run_dir: Path) -> bool:
    return RunFolder(run_dir).exists or bool(Series(run_dir).runs())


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
