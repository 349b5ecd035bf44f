import pytest

from seatrial.base.errors import SeatrialError, SetupError, TransientError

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
