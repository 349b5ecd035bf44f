import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from seatrial.base.errors import SeatrialError, SetupError, TransientError
from seatrial.flows.support.server import prefect_api

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "tries"), [(TransientError, 2), (SeatrialError, 1), (SetupError, 1), (KeyError, 1)])
async def test_only_transient_faults_are_tried_again(prefect_url, kind, tries):
    from prefect.settings import temporary_settings

    from seatrial.tasks.support.stage import stage

    calls = []

    @stage("failing", retries=1)
    async def failing():
        calls.append(kind)
        raise kind("no")

    with temporary_settings({"PREFECT_API_URL": prefect_url}), pytest.raises(kind):
        await failing()
    assert len(calls) == tries


def test_an_embedded_server_writes_its_last_batch_of_stages_before_it_ends(new_home):
    from prefect.settings import temporary_settings

    from seatrial.tasks.support.stage import stage

    @stage("last")
    async def last():
        pass

    home = Path(new_home["PREFECT_HOME"])
    with temporary_settings({"PREFECT_HOME": home, "PREFECT_API_URL": None}), prefect_api():
        asyncio.run(last())
    with closing(sqlite3.connect(home / "prefect.db")) as database:
        assert database.execute("SELECT state_type FROM task_run").fetchall() == [("COMPLETED",)]
