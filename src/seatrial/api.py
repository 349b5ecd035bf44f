"""Seatrial from Python. Inside a Prefect flow, `train` and `evaluate` run as its subflows."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from seatrial import config as configs
from seatrial.base.files import write_text
from seatrial.base.paths import cache_dir
from seatrial.config import Config
from seatrial.config.resuming import values_to_launch
from seatrial.flows.support.calling import call_flow, run_blocking
from seatrial.gateway.endpoints.addresses import withholding_secrets

if TYPE_CHECKING:
    from seatrial.reporting.frames import Run

type Overrides = Mapping[str, Any] | Sequence[str]
"""`{"trainer.max_training_steps": 3}`, or `["trainer.max_training_steps=3"]`."""


def load_config(path: str | Path | None = None, overrides: Overrides = (), *, from_env: bool = False) -> Config:
    """With no file, the overrides are the whole config. Raises a `SetupError` that names every mistake."""
    if path is None and not from_env:
        path = _write_to_cache("{}")
    return configs.load_config(path, _as_text(overrides), from_env=from_env, only_scores=True)


def train(config: str | Path | Config, overrides: Overrides = ()) -> "Run":
    """Train, or resume the config's unfinished run. Raises `RunStoppedError` if the run is stopped."""
    from seatrial.reporting.frames import open_run

    return open_run(call_flow(_import_train_flow, config=_config_path(config), overrides=_as_text(overrides)))


def evaluate(
    config: str | Path | Config,
    overrides: Overrides = (),
    *,
    checkpoint: str | int | Path | None = None,
    samples: int | None = None,
    split: Literal["held-out", "train", "all"] = "held-out",
    endpoint: str | None = None,
    model: str | None = None,
    key_variable: str | None = None,
    extra_body: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Score `model.name`, a checkpoint or an endpoint. Returns what `seatrial eval --json` prints.

    A checkpoint is a folder, a step, `latest` or `best`. `model` is the endpoint's name for its model.
    """
    name = None if checkpoint is None else str(checkpoint)
    with withholding_secrets(endpoint, key_variable) as url:
        result: dict[str, Any] = call_flow(
            _import_score_flow,
            config=_config_path(config),
            overrides=_as_text(overrides),
            checkpoint=name,
            samples=samples,
            split=split,
            endpoint=url,
            model=model,
            key_variable=key_variable,
            extra_body=extra_body,
        )
    return result


def teach(
    config: str | Path | Config,
    overrides: Overrides = (),
    *,
    endpoint: str,
    model: str | None = None,
    tasks: int = 256,
    tries: int = 4,
    key_variable: str | None = None,
    extra_body: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Collect an endpoint's rewarded episodes. The result's `warm_start` is the folder for `data.warm_start`."""
    with withholding_secrets(endpoint, key_variable) as url:
        result: dict[str, Any] = call_flow(
            _import_teach_flow,
            config=_config_path(config),
            overrides=_as_text(overrides),
            endpoint=url,
            model=model,
            tasks=tasks,
            tries=tries,
            key_variable=key_variable,
            extra_body=extra_body,
        )
    return result


def export(
    rows: str | Path,
    out: str | Path,
    *,
    kind: Literal["localize", "fix"] = "localize",
    repos: str | Path | None = None,
    use_images: bool = False,
) -> list[Path]:
    """Turn a file of rows into Harbor tasks in `out`, as `seatrial export` does. Returns the tasks' folders."""
    from seatrial.fix_tasks.rows.files import export_file

    clones = None
    if repos is not None:
        clones = _absolute(repos)
    result = export_file(_absolute(rows), _absolute(out), kind=kind, repos=clones, use_images=use_images)
    return [result.folder / name for name in result.names]


def save(
    run_dir: str | Path,
    out: str | Path,
    *,
    checkpoint: str | int = "latest",
    adapter: bool = False,
    base_model: str | Path | None = None,
    start_job: bool = False,
) -> Path:
    """Write a checkpoint as a model folder, as `seatrial save` does. Returns the folder."""
    from seatrial.training.saving.checkpoint_model import needs_cortex_job, plan_save, save_model

    base = None if base_model is None else str(base_model)
    request = plan_save(
        Path(run_dir), Path(out), str(checkpoint), as_adapter=adapter, base_model=base, start_job=start_job
    )
    if request.note:
        logging.getLogger("seatrial").info("%s", request.note)
    if needs_cortex_job(request):
        run = str(request.run.path)
        call_flow(_import_save_flow, run_dir=run, out=str(request.out), step=request.step, adapter=adapter)
    else:
        run_blocking(save_model(request))
    return request.out


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def _import_train_flow() -> Callable[..., Any]:
    from seatrial.flows.run import train

    return train


def _import_score_flow() -> Callable[..., Any]:
    from seatrial.flows.evaluation import score

    return score


def _import_save_flow() -> Callable[..., Any]:
    from seatrial.flows.saving import save

    return save


def _import_teach_flow() -> Callable[..., Any]:
    from seatrial.flows.teacher import teach

    return teach


def _config_path(config: str | Path | Config) -> str:
    """Returns a path to the config. Prefect stores a flow's parameters for its retries, so a flow takes no object."""
    if isinstance(config, Config):
        return str(_write_to_cache(json.dumps(values_to_launch(config))))
    return str(config)


def _write_to_cache(text: str) -> Path:
    path = cache_dir() / "configs" / hashlib.sha256(text.encode()).hexdigest()[:16] / "seatrial.json"
    write_text(path, text)
    return path


def _as_text(overrides: Overrides) -> list[str]:
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return list(overrides)
    return [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()]
