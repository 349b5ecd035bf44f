"""Has a worker process turn a checkpoint into a model, so that the caller needs no torch and keeps no memory."""

import tempfile
from pathlib import Path
from typing import cast

from seatrial.base.errors import SeatrialError, SetupError
from seatrial.trainer.backends.local.connection import WorkerConnection
from seatrial.trainer.backends.local.worker_group import KilledError, WorkerGroup
from seatrial.trainer.specs import CheckpointExport
from seatrial.trainer.tokenizer import TokenizerSpec


async def export_in_worker(export: CheckpointExport) -> TokenizerSpec:
    """Writes the model on the CPU, and returns its tokenizer. The worker's log is kept only if the worker fails."""
    with tempfile.NamedTemporaryFile(prefix="seatrial-save-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    connection = await WorkerConnection.spawn(log, lambda notice: None, 0, {})
    workers = WorkerGroup(connection, stall_seconds=None, log=log)
    has_failed = False
    try:
        tokenizer = await workers.call("tokenizer", [(export.model,)])
        await workers.call("export_checkpoint", [(export,)])
    except KilledError as error:
        has_failed = True
        raise SeatrialError(f"{error} The machine may lack the memory: saving takes 4 bytes a parameter.") from None
    except SeatrialError as error:
        has_failed = not isinstance(error, SetupError)
        raise
    finally:
        await workers.end()
        if not has_failed:
            log.unlink()
    return cast(TokenizerSpec, tokenizer)
