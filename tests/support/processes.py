import asyncio
import os
import time
from contextlib import suppress

import psutil

from tests.support.startup.fork_server import supervisor_name

_SHARED = ("seatrial.flows.support.embedded_server", "multiprocessing.resource_tracker")


def eventually(condition, seconds=30):
    """Wait until the condition gives a true value or the time is up, and return its last value."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.thread_time()
        value = condition()
        if value or time.monotonic() >= deadline:
            return value
        cost = time.thread_time() - began
        time.sleep(min(max(0.05, 20 * cost), 0.5))  # A costly condition must not take the CPU from what it waits for.


async def until(condition, seconds=60):
    """Wait until the condition gives a true value, while the event loop runs. Raises if the time is up."""
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.05)
    return value


def is_dead(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def gone(processes):
    return eventually(lambda: all(map(is_dead, processes)))


def working_process(process):
    """The fork that does this process's work, or else the process itself. See startup/fork_server.py."""
    for each in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, IndexError):
            if each.name() == supervisor_name(process.pid):
                return each.children()[0]
    return process


def descendants(parent, word=""):
    """The living descendants whose command line holds `word`. Leaves out what all the tests share."""
    found = []
    shared = ()
    if parent.pid == os.getpid():
        shared = _SHARED
    else:
        parent = working_process(parent)
    for process in parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            line = " ".join(process.cmdline())
            if not is_dead(process) and word in line and not any(each in line for each in shared):
                found.append(process)
    return found


def trainer_of(parent):
    (process,) = descendants(parent, "seatrial.trainer.backends.local.worker")
    return process
