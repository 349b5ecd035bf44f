import os
import shutil
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
from filelock import FileLock

from seatrial.flows.support.server import prefect_api
from tests.support.prefect_api import Api, with_new_home
from tests.support.runs import write_job
from tests.support.simulated import write_simulated_job


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="session")
def empty_database(request, tmp_path_factory):
    """A Prefect database with no runs in it.

    Prefect takes longer to make one than most runs take. So one pytest worker makes it, and pytest's cache keeps it.
    """
    from prefect.settings import temporary_settings

    cached = request.config.cache.mkdir(f"prefect-{version('prefect')}") / "prefect.db"
    with FileLock(cached.with_suffix(".lock")):
        if not cached.exists():
            home = tmp_path_factory.mktemp("first-prefect-home")
            with temporary_settings({"PREFECT_HOME": home, "PREFECT_API_URL": None}), prefect_api():
                pass
            with closing(sqlite3.connect(home / "prefect.db")) as database:
                database.execute("VACUUM INTO ?", [str(home / "copy.db")])
            shutil.copy(home / "copy.db", cached.with_suffix(".partial"))
            cached.with_suffix(".partial").replace(cached)
    return cached


@pytest.fixture(scope="package")
def prefect_url(private_home, empty_database):
    """One real Prefect server for all of a pytest worker's tests in this folder. Even an idle one takes CPU time.

    Its password is in the address, for plain HTTP calls, and in the environment, for Prefect's clients.
    """
    from prefect.settings import get_current_settings, temporary_settings

    home = Path(os.environ["PREFECT_HOME"])
    home.mkdir(exist_ok=True)
    if not (home / "prefect.db").exists():
        shutil.copy(empty_database, home)
    with temporary_settings({"PREFECT_HOME": home, "PREFECT_API_URL": None}), prefect_api():
        api = get_current_settings().api
        password = api.auth_string.get_secret_value()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PREFECT_API_AUTH_STRING", password)
            patch.setenv("PREFECT_UI_URL", api.url.removesuffix("/api"))  # Prefect logs it, and would take the API's.
            yield api.url.replace("://", f"://{password}@")


@pytest.fixture
def new_home(prefect_url, empty_database, tmp_path):
    return with_new_home(tmp_path, empty_database)


@pytest.fixture(scope="package")
def shared_server(prefect_url):
    """The environment of a command that uses that server."""
    return {**os.environ, "PREFECT_API_URL": prefect_url}


@pytest.fixture(scope="session")
def light_job(tmp_path_factory):
    """For the simulated backend."""
    return write_simulated_job(tmp_path_factory.mktemp("light"))


@pytest.fixture
def api(prefect_url):
    """Flows in this process use the shared server too."""
    from prefect.settings import temporary_settings

    with temporary_settings({"PREFECT_API_URL": prefect_url}):
        yield Api(prefect_url)
