"""Python runs this at the start of each process that a test starts, because conftest.py puts it on PYTHONPATH.

Most of those processes live for seconds and mainly import. Fewer garbage collections save about a sixth of that time.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000)


@atexit.register
def _skip_the_collections_at_exit():
    if "triton" not in sys.modules:  # Triton would print its objects as leaks.
        gc.freeze()


def _fork_server_name():
    """Return the server whose fork this process should be, if any. See fork_server.py, whose import is slow."""
    program = os.path.basename(sys.argv[0])
    if program == "-m":
        program = sys.orig_argv[-len(sys.argv)]
    is_forked_command = os.environ.pop("SEATRIAL_TEST_FORKED_COMMAND", None)
    if program in os.environ.get("SEATRIAL_TEST_FORKED", "").split():
        if program in ("prefect.engine", "_workspace_runtime_bootstrap.py"):
            return "commands"
        return "heavy" if program == "seatrial" else "trainers"
    return "commands" if is_forked_command else None


_server_name = _fork_server_name()
if _server_name and "SEATRIAL_TEST_FORK_SERVER" in os.environ:
    import fork_server

    fork_server.become_proxy(_server_name)
