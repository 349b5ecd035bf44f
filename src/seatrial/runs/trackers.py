"""Copies a run's metrics to TensorBoard and to Weights & Biases. The run folder says what there is to send."""

import logging
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from seatrial.durable import read_json, write_json
from seatrial.errors import SetupError, did_you_mean, first_line
from seatrial.extras import lacks_extra
from seatrial.redaction import redacted, remember_secret
from seatrial.runs.folder import RunFolder
from seatrial.runs.report.reading import numbers, settings
from seatrial.text import printable

logger = logging.getLogger(__name__)

type Key = tuple[int, str]
"""A step, and the folder of its record: `steps` or `evals`."""

_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb"}
_PREFIXES = {"steps": "train/", "evals": "eval/all/"}
_WANDB_START_SECONDS = 30
_WANDB_FINISH_SECONDS = 10
"""A stop must not wait long for a network. `wandb sync` sends what is left."""


class _Tracker(Protocol):
    sent: list[Key]

    def send(self, key: Key, values: dict[str, float], when: float) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


def check_trackers(names: Iterable[str]) -> None:
    """Uses no network, so it finds a missing login but not a wrong one."""
    problems = []
    for name in dict.fromkeys(names):
        if name not in _MODULES:
            problems.append(f"{name} is neither tensorboard nor wandb.{did_you_mean(name, _MODULES)}")
        elif find_spec(_MODULES[name]) is None:
            problems.append(lacks_extra(name, name))
        elif name == "wandb" and (problem := _wandb_problem()):
            problems.append(problem)
    if problems:
        raise SetupError(*(redacted(f"run.trackers: {problem}") for problem in problems))


class Trackers:
    """Its methods block, may be called from any thread, and never raise. A tracker that fails is dropped."""

    def __init__(self, names: Iterable[str], folder: RunFolder) -> None:
        self._names, self._folder = list(dict.fromkeys(names)), folder
        self._open: dict[str, _Tracker] = {}
        self._lock = threading.Lock()

    def catch_up(self) -> None:
        """Send the steps and evaluations that have not been sent, by this process or by an earlier one."""
        with self._lock:
            for name in list(self._names):
                try:
                    self._catch_up(name)
                except Exception as error:
                    _warn(name, error)
                    self._names.remove(name)
                    with suppress(Exception):
                        self._open.pop(name).close()

    def close(self) -> None:
        with self._lock:
            self._names.clear()
            while self._open:
                name, tracker = self._open.popitem()
                try:
                    tracker.close()
                except Exception as error:
                    _warn(name, error)

    def _catch_up(self, name: str) -> None:
        files = {
            (int(path.stem), kind): path for kind in _PREFIXES for path in (self._folder.path / kind).glob("*.json")
        }
        if name not in self._open:
            self._open[name] = _KINDS[name](self._folder)
        tracker = self._open[name]
        for step, kind in sorted(files.keys() - set(tracker.sent), key=lambda key: (key[0], key[1] == "evals")):
            path = files[step, kind]
            found = numbers(read_json(path))
            values = {printable(_PREFIXES[kind] + label): value for label, value in found.items() if label != "step"}
            tracker.send((step, kind), values, path.stat().st_mtime)
            tracker.sent.append((step, kind))
        tracker.flush()


def _warn(name: str, error: Exception) -> None:
    reason = printable(first_line(error))
    logger.warning("run.trackers: %s failed, and gets no more metrics until the run is resumed: %s", name, reason)


class _TensorBoard:
    """One event for each record, so the event files themselves say what has been sent."""

    def __init__(self, folder: RunFolder) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # type: ignore[import-untyped]
        from tensorboardX.proto.event_pb2 import Event  # type: ignore[import-untyped]

        path = folder.path / "tensorboard"
        path.mkdir(exist_ok=True)
        events = (Event.FromString(data) for file in path.glob("events.out.tfevents.*") for data in _records(file))
        self.sent = [
            (event.step, "evals" if event.summary.value[0].tag.startswith(_PREFIXES["evals"]) else "steps")
            for event in events
            if event.summary.value
        ]
        # Unlike SummaryWriter it has no queue, so what is flushed is on the disk, and a fault reaches the caller.
        self._writer = EventsWriter(str(path / "events"), f".{time.time_ns()}")
        self._event = Event

    def send(self, key: Key, values: dict[str, float], when: float) -> None:
        scalars = [{"tag": name, "simple_value": float(value)} for name, value in values.items()]
        self._writer.write_event(self._event(wall_time=when, step=key[0], summary={"value": scalars}))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _records(path: Path) -> Iterator[bytes]:
    """A TFRecord is a length, a checksum, the data and a checksum. A kill may have torn the last."""
    data, start = path.read_bytes(), 0
    while start + 12 <= len(data) and (end := start + 16 + struct.unpack_from("<Q", data, start)[0]) <= len(data):
        yield data[start + 12 : end - 4]
        start = end


class _Wandb:
    """W&B's own step counts our records, since it refuses a second row for a step. Charts use our `step`."""

    def __init__(self, folder: RunFolder) -> None:
        self._wandb = wandb = _import_wandb()
        self._ledger = folder.path / "wandb" / "sent.json"
        self._ledger.parent.mkdir(exist_ok=True)
        ledger: Any = read_json(self._ledger) if self._ledger.exists() else {"sent": [], "closed_at": 0}
        self._closed_at: int = ledger["closed_at"]
        chosen = _wandb_settings()
        try:
            self._run = wandb.init(
                id=folder.id,
                resume="allow",
                mode=chosen.mode,
                project=chosen.project or "seatrial",
                name=chosen.run_name or folder.path.name,
                dir=folder.path,
                config=settings(folder),
                reinit="create_new",
                settings=wandb.Settings(
                    console="off",
                    silent=True,
                    disable_git=True,
                    save_code=False,
                    x_disable_meta=True,
                    x_disable_stats=True,
                    x_save_requirements=False,
                    init_timeout=_WANDB_START_SECONDS,
                    finish_timeout=_WANDB_FINISH_SECONDS,
                ),
            )
            self._run.define_metric("*", step_metric="step")
            # A kill loses what W&B's process still holds. The server knows what it got; offline, only a close is sure.
            arrived = self._closed_at if self._run.offline else self._run.step
            self.sent: list[Key] = [(step, kind) for step, kind in ledger["sent"][:arrived]]
        except BaseException:
            wandb.teardown()
            raise

    def send(self, key: Key, values: dict[str, float], when: float) -> None:
        self._run.log({**values, "step": key[0]}, step=len(self.sent), commit=True)

    def flush(self) -> None:
        write_json(self._ledger, {"sent": self.sent, "closed_at": self._closed_at})

    def close(self) -> None:
        try:
            self._run.finish()
            self._closed_at = len(self.sent)
            self.flush()
        finally:
            self._wandb.teardown()  # Waits for W&B's process to end.


_KINDS: dict[str, Callable[[RunFolder], _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


def _import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Covers its telemetry too.
    remember_secret(os.environ.get("WANDB_API_KEY"))
    import wandb

    return wandb


def _wandb_settings() -> Any:
    """The user's own, from `wandb offline` and the like, and from the environment."""
    chosen = _import_wandb().Settings(silent=True)
    chosen.update_from_system_settings()
    chosen.update_from_env_vars(os.environ)
    return chosen


def _wandb_problem() -> str | None:
    try:
        chosen = _wandb_settings()
        if chosen.mode in ("offline", "dryrun", "disabled"):
            return None
        from wandb.sdk.lib.wbauth import authenticate_session

        login = authenticate_session(host=chosen.base_url, source="seatrial", prompt=False, update_session=False)
    except Exception as error:  # W&B's own kinds, and pydantic's.
        return f"wandb's settings are wrong: {' '.join(str(error).split())[:300]}"
    remember_secret(getattr(login, "api_key", None))
    return None if login else "wandb has no login. Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline."
