"""Writes one of a run's checkpoints as a model folder. It takes no lock, so the run may go on meanwhile."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import SetupError, first_line
from seatrial.base.files import link_or_copy, new_folder, remove_abandoned
from seatrial.base.paths import describe_missing, display_path
from seatrial.config import Config
from seatrial.config.keys import MISSING, assign
from seatrial.config.resuming import StoredSettings
from seatrial.gateway.chat import Chat
from seatrial.reporting.summaries import DAMAGE, schedule_dir
from seatrial.runs.folder import RunFolder
from seatrial.runs.manifests import MANIFEST, find_damage
from seatrial.runs.schedules.folders import resolve_folder
from seatrial.trainer.backends.local.exporting import export_in_worker
from seatrial.trainer.protocols import Backend
from seatrial.trainer.specs import CheckpointExport
from seatrial.training.finding_checkpoints import checkpoint_folder, describe_best, find_step, names_step
from seatrial.training.publishing import save_users_template
from seatrial.training.saving.model_card import write_model_card


@dataclass(frozen=True)
class SaveRequest:
    """What to save and where, after the quick checks."""

    run: RunFolder
    step: int
    config: Config
    out: Path
    as_adapter: bool
    note: str | None
    """What the user should know about a checkpoint that was chosen by its score."""


def plan_save(
    run_dir: Path,
    out: Path,
    checkpoint: str,
    *,
    as_adapter: bool = False,
    base_model: str | None = None,
    start_job: bool = False,
) -> SaveRequest:
    """Raises a `SetupError` for all that can be found wrong without loading a model."""
    if not names_step(checkpoint):
        raise SetupError(f"--checkpoint: {checkpoint} is not a step, `latest` or `best`.")
    run_dir = schedule_dir(resolve_folder(run_dir))
    if (run_dir / MANIFEST).exists():
        raise SetupError(
            f"{display_path(run_dir)} is a checkpoint. Give its run's folder, and its step in --checkpoint."
        )
    RunFolder(run_dir).or_latest_inside().header()  # Raises a clear error if this is no run folder.
    try:
        run, step = find_step(run_dir, checkpoint)
        config = _config_of(run, base_model)
        note = describe_best(run_dir, run) if checkpoint == "best" else None
    except SetupError:
        raise
    except DAMAGE as error:
        raise SetupError(f"A record in {display_path(run_dir)} is damaged: {first_line(error)}") from error
    request = SaveRequest(run, step, config, out.expanduser().resolve(), as_adapter, note)
    if as_adapter and not config.trainer.lora.rank:
        raise SetupError(f"--adapter: {display_path(run.path)} trained the full weights, so it has no adapter.")
    if config.trainer.backend == "cortex" and config.trainer.lora.rank and not as_adapter:
        raise SetupError("Cortex gives a LoRA only as an adapter. Add --adapter.")
    _check_destination(request)
    if not _is_published(request):
        checkpoint_folder(run, step)
    if needs_cortex_job(request) and not start_job:
        cortex = config.trainer.cortex
        raise SetupError(
            f"The weights of step {step} are in Snowflake, and only a Cortex job can export them. "
            f"Add --start-job to start one with {cortex.training_gpus + cortex.sampling_gpus} GPUs for that."
        )
    return request


def needs_cortex_job(request: SaveRequest) -> bool:
    """Whether the weights are in Snowflake, from where only a Cortex job can export them."""
    return request.config.trainer.backend == "cortex" and not _is_published(request)


async def save_model(request: SaveRequest) -> None:
    """Writes the model from the files on this machine."""
    with _new_model_folder(request) as folder:
        if _is_published(request):
            await asyncio.to_thread(_copy_published, request, folder)
        else:
            await _export_checkpoint(request, folder)


async def save_through_backend(request: SaveRequest, backend: Backend) -> None:
    """Has a backend that has not started load the checkpoint and export it. The caller closes the backend."""
    chat = Chat(request.config.model, await backend.tokenizer())
    readiness = await backend.inspect(chat.context_tokens(request.config.rollout.max_context), 1, trains=False)
    if readiness.problems:
        raise SetupError(*readiness.problems)
    await backend.start()
    await backend.restore(checkpoint_folder(request.run, request.step))
    with _new_model_folder(request) as folder:
        await backend.export(folder)
        save_users_template(folder, chat)


@contextmanager
def _new_model_folder(request: SaveRequest) -> Iterator[Path]:
    """Yields a folder to fill. It gets its card, and then its name, unless something else has taken that meanwhile."""
    out = request.out
    remove_abandoned(out.parent, name=out.name)
    with new_folder(out, replace=False) as folder:
        yield folder
        write_model_card(folder, request.run, request.step)
        written = folder.stat()
    if not os.path.samestat(written, out.stat()):
        raise SetupError(f"Something else has written {display_path(out)} meanwhile. It was left as it is.")


def _config_of(run: RunFolder, base_model: str | None) -> Config:
    settings = StoredSettings(run.path).as_of_now()
    settings["run.dir"] = run.path
    # The run's own copy of the template is the one that it trained with, and is there on any machine.
    settings["model.chat_template"] = run.chat_template if run.chat_template.exists() else None
    if base_model:
        folder = Path(base_model).expanduser()
        settings["model.name"] = str(folder.absolute()) if folder.is_dir() else base_model
    values: dict[str, Any] = {}
    for key, value in settings.items():
        if value is not MISSING:
            assign(values, key, value)
    return Config.model_validate(values)


def _check_destination(request: SaveRequest) -> None:
    out = request.out
    shown = display_path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SetupError(f"{shown} exists already, and nothing is overwritten. Name a new folder.")
    if out == Path.cwd() or out.is_mount():
        raise SetupError(f"{shown} is in use, so a finished folder cannot be moved there. Name a new folder inside it.")
    if out.is_relative_to(request.run.path.resolve()):
        first_name = out.relative_to(request.run.path.resolve()).parts[0]
        if first_name == request.run.model.name or first_name in ("checkpoints", "trials"):
            raise SetupError(f"The run replaces or removes what lies in {shown}. Name a folder outside the run's.")
    parent = next(folder for folder in out.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise SetupError(f"{shown} cannot be made: {display_path(parent)} is no folder that you may write to.")


def _is_published(request: SaveRequest) -> bool:
    """Whether the run's own `model` folder is what was asked for. Copying it needs no base model and little memory."""
    run = request.run
    is_current = run.header().get("model_step") == request.step == run.steps_done()
    holds_adapter = (run.model / "adapter_config.json").exists()
    return is_current and run.model.is_dir() and holds_adapter == request.as_adapter


def _copy_published(request: SaveRequest, folder: Path) -> None:
    """Copies no modes, because an earlier version left its weights readable only by their owner."""
    source = request.run.model
    for file in source.rglob("*"):
        if file.is_file():
            target = folder / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    if not _is_published(request):
        raise SetupError(f"{display_path(request.run.path)} went on while its model was copied. Try again.")


async def _export_checkpoint(request: SaveRequest, folder: Path) -> None:
    config = request.config
    base = Path(config.model.name)
    if base.is_absolute() and not base.exists():
        raise SetupError(f"The run's base model {describe_missing(base)} Say where it is now with --base-model.")
    with _held_checkpoint(request, folder) as checkpoint:
        problem = await find_damage(checkpoint)
        if problem:
            raise SetupError(f"The checkpoint of step {request.step} is damaged: {problem}")
        export = CheckpointExport(
            config.model.to_spec(), config.trainer.to_spec(), config.run.seed, checkpoint, folder, request.as_adapter
        )
        tokenizer = await export_in_worker(export)
    if config.model.chat_template:
        save_users_template(folder, Chat(config.model, tokenizer))


@contextmanager
def _held_checkpoint(request: SaveRequest, folder: Path) -> Iterator[Path]:
    """Yields the checkpoint's files. A live run may prune them at any time, so they are then linked or copied first."""
    checkpoint = checkpoint_folder(request.run, request.step)
    if not request.run.has_writer():
        yield checkpoint
        return
    held = folder / ".checkpoint"
    try:
        shutil.copytree(checkpoint, held, copy_function=link_or_copy)
    except OSError:
        checkpoint_folder(request.run, request.step)  # Raises a clear error if it has just been pruned.
        raise
    yield held
    shutil.rmtree(held)
