"""What the driver can learn of the machine's GPUs and memory without torch, and without taking a GPU."""

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from seatrial.base.errors import SeatrialError
from seatrial.base.resuming import how_to_resume

logger = logging.getLogger(__name__)

_POLL_SECONDS = 5.0
_REMINDER_SECONDS = 300.0


def kills_for_memory() -> int:
    """How many processes the kernel has killed for lack of memory since it booted. 0 if the kernel does not say."""
    try:
        lines = Path("/proc/vmstat").read_text().splitlines()
    except OSError:
        return 0
    counters = dict(line.split() for line in lines)
    return int(counters.get("oom_kill", 0))


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that CUDA_VISIBLE_DEVICES leaves to this process, in the order of `cuda:N`."""
    try:
        present = _ask_nvidia_smi("uuid").split()
    except (OSError, subprocess.SubprocessError):
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return present
    visible = []
    for word in map(str.strip, listed.split(",")):
        if word.startswith("MIG-"):
            return [word]  # A process can use only one MIG slice.
        matches = [uuid for index, uuid in enumerate(present) if word == str(index) or uuid.startswith(word)]
        if not word or len(matches) != 1:
            break  # CUDA too ignores the rest of the list after an entry that names no single GPU.
        visible += matches
    return visible


async def wait_for_gpus(uuids: Sequence[str], needed: int, seconds: float) -> None:
    """Returns once each of the GPUs has `needed` bytes free. Raises a `SeatrialError` after `seconds`."""
    if not uuids:
        return
    deadline = time.monotonic() + seconds
    remind_at = 0.0
    while True:
        free = await asyncio.to_thread(_free_memory)
        busy = [f"{uuid} has {free[uuid] / 2**30:.1f}" for uuid in uuids if free.get(uuid, needed) < needed]
        if not busy:
            return
        state = f"the run needs {needed / 2**30:.1f} GiB free on each GPU, and {', '.join(busy)}"
        now = time.monotonic()
        if now >= deadline:
            raise SeatrialError(
                f"The GPUs are still busy after {seconds:g} s: {state}. `nvidia-smi` shows who holds them. "
                f"Choose others with CUDA_VISIBLE_DEVICES, or try later. {how_to_resume()}"
            )
        if now >= remind_at:
            logger.info("Waiting for busy GPUs, for at most %.0f s more: %s.", deadline - now, state)
            remind_at = now + _REMINDER_SECONDS
        await asyncio.sleep(min(_POLL_SECONDS, deadline - now))


def _free_memory() -> dict[str, int]:
    """Each GPU's free bytes, by UUID. A GPU that does not report them, such as a MIG slice, is left out."""
    try:
        output = _ask_nvidia_smi("uuid,memory.free")
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("Cannot tell whether the GPUs are busy, so the run goes on: %s", error)
        return {}
    free = {}
    for line in output.splitlines():
        uuid, _, mebibytes = line.partition(",")
        if mebibytes.strip().isdigit():
            free[uuid.strip()] = int(mebibytes) << 20
    return free


def _ask_nvidia_smi(columns: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
