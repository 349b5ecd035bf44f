"""Starts a run from the last checkpoint of an earlier run, for `run.continue_from`."""

import asyncio
import logging
import shutil
from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.base.files import link_or_copy, new_folder
from seatrial.base.paths import display_path
from seatrial.config import Config
from seatrial.config.keys import shapes_weights
from seatrial.config.resuming import StoredSettings
from seatrial.runs.folder import RunFolder
from seatrial.runs.manifests import find_damage
from seatrial.runs.records import Origin
from seatrial.runs.schedules.series import Series
from seatrial.runs.store import RunStore
from seatrial.training.task_selection.earlier_rewards import copy_inherited_rewards

logger = logging.getLogger(__name__)


async def inherit_checkpoint(config: Config, store: RunStore) -> None:
    """Links the earlier run's checkpoint into this run's folder, which then no longer depends on the earlier one."""
    if not store.has_begun:
        await _link_last_checkpoint(config, store)
        await asyncio.to_thread(copy_inherited_rewards, config.rollout, store)
    origin = store.origin()
    if origin:
        logger.info("Going on from step %d of %s.", origin.step, display_path(Path(origin.dir)))


async def _link_last_checkpoint(config: Config, store: RunStore) -> None:
    source = config.run.continue_from
    assert source is not None
    for earlier in _candidate_runs(source, store.path):
        step = await _last_intact_checkpoint(earlier)
        if not step:
            continue
        _refuse_other_weights(config, earlier)
        with new_folder(store.inherited) as folder:
            saved = earlier.checkpoint_path(step)
            await asyncio.to_thread(shutil.copytree, saved, folder, copy_function=link_or_copy, dirs_exist_ok=True)
        batch = earlier.batch(step)
        cursor = batch.cursor if batch else 0
        store.record_origin(Origin(str(earlier.path), step, earlier.first_version() + step, cursor))
        return
    if source != "last":
        raise SetupError(f"run.continue_from: {display_path(Path(source))} has no whole checkpoint.")
    logger.info("No earlier run of this schedule has a checkpoint, so this one begins with model.name.")


def _candidate_runs(source: Path | str, run_dir: Path) -> list[RunFolder]:
    """The runs that `run.continue_from` may mean, newest first."""
    if source == "last":
        series = Series.of(run_dir)
        if series is None:
            raise SetupError("run.continue_from: `last` is for runs on a schedule. Give the folder of a run.")
        candidates = series.runs()[::-1]
    else:
        candidates = [RunFolder(Path(source))]
    return [candidate for candidate in candidates if candidate.path != run_dir]


async def _last_intact_checkpoint(folder: RunFolder) -> int | None:
    folder.header()  # Raises a clear error if this is no run folder.
    for step in reversed(folder.checkpoints()):
        if not await find_damage(folder.checkpoint_path(step)):
            return step
    return None


def _refuse_other_weights(config: Config, earlier: RunFolder) -> None:
    problems = []
    for key, (old, new) in StoredSettings(earlier.path).changes(config).items():
        if shapes_weights(key):
            problems.append(
                f"run.continue_from: {display_path(earlier.path)} has {key}={old}, so its checkpoint does not fit "
                f"{new}. Put the setting back, or start a new run in another run.dir."
            )
    if problems:
        raise SetupError(*problems)
