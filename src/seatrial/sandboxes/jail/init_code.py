"""Keeps a compiled copy of the init process's code in the cache.

The code runs on the machine's own Python, which sees it read-only and so cannot keep its bytecode. Compiling it anew
would take every sandbox longer than starting Python does.
"""

import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from seatrial.base.files import new_folder
from seatrial.base.paths import cache_dir

SCRIPT = "init.py"

_MODULES = ("init_process.py", "fallocate_gate.py", "ownership.py")
# Python never keeps the bytecode of the script that it is given, so the script only imports the rest.
_SCRIPT_TEXT = b"""\
import sys

sys.path.insert(0, __file__.rpartition("/")[0])
import init_process

init_process.main()
"""


def init_code_folder(python: str) -> Path:
    """Returns a folder with `SCRIPT`, the modules that it imports, and their bytecode for the interpreter `python`."""
    sources = _sources()
    key = hashlib.sha256(ascii((os.path.realpath(python), sources)).encode()).hexdigest()[:24]
    target = cache_dir() / "init" / key
    if not target.exists():
        with new_folder(target, replace=False) as folder:
            for name, text in sources.items():
                (folder / name).write_bytes(text)
            # If this fails, the init process compiles its code itself.
            subprocess.run([python, "-I", "-S", "-m", "compileall", "-d", "init", folder], capture_output=True)
    return target


@cache
def _sources() -> dict[str, bytes]:
    modules = {name: Path(__file__).with_name(name).read_bytes() for name in _MODULES}
    return {SCRIPT: _SCRIPT_TEXT, **modules}
