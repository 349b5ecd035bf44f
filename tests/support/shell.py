"""A user's shell, for commands as the manual writes them."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.processes import eventually
from tests.support.runs import ROOT, SEATRIAL
from tests.support.startup.fork_server import FORKED_COMMAND


class Shell:
    """Runs command lines with `home` as the home folder. A `cd`, `export` or `source` holds for later lines too."""

    def __init__(self, home, env, seatrial=SEATRIAL):
        self._home = home
        self._seatrial = seatrial
        self._earlier = []
        self._env = {
            "HF_HOME": str(Path.home() / ".cache/huggingface"),
            **env,
            "HOME": str(home),
            "MAKEFLAGS": "",  # Those of the `make` that runs the tests are not the user's.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)])),
        }

    def run(self, line, *more):
        """Return the command's output, or fail if the command does. `more` are further arguments."""
        result = subprocess.run(**self._call(line, more, FORKED_COMMAND), capture_output=True, text=True)
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
        if line.startswith(("cd ", "export ", "source ")):
            self._earlier.append(line)
        return result.stdout

    @contextmanager
    def serving(self, line, *more, until):
        """Run a command that goes on until Ctrl-C. The block starts once the command has printed `until`."""
        with (
            tempfile.NamedTemporaryFile() as log,
            subprocess.Popen(**self._call(line, more, {}), stdout=log, stderr=log, start_new_session=True) as process,
        ):
            output = Path(log.name).read_text
            try:
                eventually(lambda: until in output() or process.poll() is not None, 180)
                assert until in output() and process.poll() is None, f"{line}\n{output()}"
                yield
                os.killpg(process.pid, signal.SIGINT)
                assert eventually(lambda: process.poll() is not None, 60), f"Ctrl-C did not stop {line}\n{output()}"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _call(self, line, more, variables):
        """`variables` are for the `seatrial` command alone."""
        program = ["env", *(f"{name}={value}" for name, value in variables.items()), *self._seatrial]
        function = f'seatrial() {{ exec {shlex.join(program)} "$@"; }}'
        script = "\n".join([function, *self._earlier, f"{line} {shlex.join(map(str, more))}"])
        return {"args": ["bash", "-ec", script], "cwd": self._home, "env": self._env, "stdin": subprocess.DEVNULL}
