import gc
import os
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from seatrial.base.telemetry import disable_telemetry
from tests.support.startup import fork_server
from tests.support.startup.servers import running_fork_servers

disable_telemetry()  # Before a test imports any dependency.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # No test needs the machine's credentials.
os.environ["UV_PYTHON_DOWNLOADS"] = "never"  # uv would fetch a Python that the machine lacks.

# Tiny models gain nothing from threads, and lose much when the cores are busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")

_STARTUP = Path(__file__).parent / "support/startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_STARTUP)]))

_QUICK_FOLDERS = ("tests/base/", "tests/cli/", "tests/config/", "tests/gateway/", "tests/runs/", "tests/snowflake/")

# A shell ignores these for a job in the background, and the runs that the tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting the tests imports millions of objects that live for ever, so the garbage collector skips them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    """Starts the fork servers, before xdist starts its workers. fork_server.py says which processes are forks."""
    if fork_server.ADDRESS in os.environ:  # This is such a worker, or a pytest that a test has started.
        return
    stack = ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(running_fork_servers())


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton prints its objects as leaks at exit.


def pytest_ignore_collect(collection_path, config):
    """A GPU machine need not have what the other tests import."""
    if config.option.markexpr == "gpu" and collection_path.name not in ("trainer", "test_gpu.py"):
        return True
    return None


def pytest_collection_modifyitems(items):
    """The folders with only short files go last, so that xdist's workers finish at about the same time."""
    items.sort(key=lambda item: item.nodeid.startswith(_QUICK_FOLDERS))


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test touches the user's cache, Prefect server or image registries, or takes the variables of their runs."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PREFECT_API_")]:
            patch.delenv(name)
        for name in [
            name
            for name in os.environ
            if name == "CKPT_DIR" or re.search("HARBOR_(?!TELEMETRY)|^OPENHANDS_|^ARCTIC_", name)
        ]:
            patch.delenv(name)
        patch.setenv("SEATRIAL_CACHE", str(home / "cache"))
        patch.setenv("PREFECT_HOME", str(home / "prefect"))
        blocked = [f'[[registry]]\nprefix = "*.{domain}"\nblocked = true\n' for domain in ("io", "com", "aws")]
        (home / "registries.conf").write_text("".join(blocked))
        patch.setenv("CONTAINERS_REGISTRIES_CONF", str(home / "registries.conf"))
        yield home


@pytest.fixture
def ordinary_trainers(monkeypatch):
    """For the tests of what the trainer's process imports. Their trainers are no forks."""
    monkeypatch.delenv(fork_server.PROGRAMS, raising=False)
