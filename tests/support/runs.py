"""A job that a tiny random model can learn, and the command line to run it with."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.jobs import COLOURS, write_config
from tests.support.models import save_model, word_tokenizer
from tests.support.startup.fork_server import FORKED_COMMAND

SEATRIAL = [sys.executable, "-m", "seatrial"]
ROOT = Path(__file__).parents[2]


def write_job(folder):
    """Write the model, the tasks and the config. Returns the config's path."""
    words = [*COLOURS, *(f">{colour};" for colour in COLOURS)]
    tokenizer = word_tokenizer(words)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    save_model(folder / "model", tokenizer=tokenizer, initializer_range=0.1)
    return write_config(folder, group_size=8)


def seatrial(*arguments, cwd=ROOT, env=os.environ, program=SEATRIAL, **options):
    command = [*program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env | FORKED_COMMAND, **options)


def status(folder):
    return json.loads(seatrial("status", folder, "--json", check=True).stdout)
