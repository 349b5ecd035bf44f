"""Follows advice as a user would: by pasting its command."""

import shlex

from seatrial.config import load_config
from seatrial.runs.store import RunStore


def config_of(command):
    """Loads the config that a `seatrial VERB CONFIG [KEY=VALUE ...] [--option ...]` command names."""
    program, _, config, *rest = shlex.split(command)
    assert program == "seatrial"
    return load_config(config, [word for word in rest if "=" in word])


def accepted(command):
    """Opens the run folder as the command would, which raises if it is refused. Returns the config."""
    config = config_of(command)
    RunStore(config).close("stopped")
    return config
