"""What a killed run leaves is released, and nothing else. Docker's containers stand for all that outlives a driver."""

import os
import shutil
import subprocess
from contextlib import ExitStack

import psutil
import pytest
from prefect.blocks.system import Secret
from prefect.client.schemas.objects import FlowRun
from prefect.states import Crashed

from seatrial.base.errors import SeatrialError, SetupError
from seatrial.flows.janitor import janitor
from seatrial.flows.run import train
from seatrial.runs.folder import RunFolder
from tests.support.docker import install_docker, live
from tests.support.processes import descendants, eventually, gone, working_process
from tests.support.runs import ROOT, seatrial, status
from tests.support.simulated import SIMULATED, SimulatedBackend, simulating
from tests.support.startup.fork_server import FORKED_COMMAND

pytestmark = pytest.mark.slow


@pytest.fixture
def docker(tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    (program := install_docker(tmp_path, monkeypatch)).with_suffix(".hangs").touch()
    return program


@pytest.fixture
def start(light_job, docker, prefect_url):
    """Starts a run, and waits until it has a container that it did not have before."""

    def start(folder, wait=True):
        before = folder.leases.still_open()
        command = [
            *SIMULATED,
            "run",
            str(light_job),
            f"run.dir={folder.path}",
            "sandbox.type=docker",
            "rollout.concurrency=2",
        ]
        env = os.environ | {"PREFECT_API_URL": prefect_url} | FORKED_COMMAND
        driver = drivers.enter_context(
            psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=ROOT, env=env)
        )
        drivers.callback(lambda: driver.poll() is None and driver.kill())
        if wait:
            assert eventually(
                lambda: (
                    parts(folder) and folder.leases.still_open() != before and set(parts(folder)) <= set(live(docker))
                ),
                120,
            )
        return driver

    with ExitStack() as drivers:
        yield start


def parts(folder):
    return sorted(f"{kind}.{lease.id}" for lease in folder.leases.still_open() for kind in ("container", "network"))


def power_cut(driver):
    """The watchdog dies too."""
    processes = [*descendants(driver, "seatrial.driver.watchdog"), working_process(driver)]
    for process in processes:
        process.kill()
    assert len(processes) == 2 and gone(processes)


def test_two_runs_share_a_machine_and_each_death_releases_only_its_own(tmp_path, docker, start):
    ours, theirs = RunFolder(tmp_path / "ours"), RunFolder(tmp_path / "theirs")
    first, _ = start(ours), start(theirs)
    before, second = live(docker), start(ours, wait=False)
    assert "another run is using" in second.communicate(timeout=120)[1] and second.returncode == 2
    assert live(docker) == before == sorted(parts(ours) + parts(theirs)) and status(ours.path)["state"] == "running"
    power_cut(first)
    again = start(ours)
    assert live(docker) == sorted(parts(ours) + parts(theirs)) != before and len(before) == len(live(docker)) == 4
    children = descendants(again)
    again.kill()
    assert gone(children) and live(docker) == parts(theirs) and not parts(ours)
    assert "The driver died. Leases released: 1; left: 0." in ours.log.read_text()
    shutil.copytree(theirs.path, tmp_path / "copy")
    for arguments in ([], [theirs.path], [tmp_path / "copy"]):
        assert "is left alone" in seatrial("cleanup", *arguments).stdout and len(live(docker)) == 2


async def test_cleanup_the_hooks_and_the_janitor_each_release_a_dead_runs_leases(tmp_path, docker, start, api):
    folder = RunFolder(tmp_path / "run")
    power_cut(start(folder))
    docker.with_suffix(".live").joinpath(stranger := "container.someone-elses").touch()
    shutil.copytree(tmp_path / "cache/runs", tmp_path / "registry")
    (lease,), held, flow_run = folder.leases.still_open(), live(docker), folder.header()["flow_run"]

    def released():
        """And put back, for the next means."""
        is_gone = live(docker) == [stranger] and not folder.leases.still_open()
        folder.leases.open(lease)
        shutil.copytree(tmp_path / "registry", tmp_path / "cache/runs", dirs_exist_ok=True)
        for name in held:
            docker.with_suffix(".live").joinpath(name).touch()
        return is_gone

    assert (
        f"would release docker-project {lease.id}" in seatrial("cleanup", "--dry-run").stdout and live(docker) == held
    )
    docker.with_suffix(".engine").write_text("second-engine")
    assert seatrial("cleanup").returncode == 1
    with pytest.raises(SeatrialError, match="1 leases could not be released"):
        await janitor()
    assert live(docker) == held and folder.leases.still_open() and api.state(flow_run) == "CRASHED"
    docker.with_suffix(".engine").write_text("first-engine")
    assert seatrial("cleanup").returncode == 0 and released()
    assert "released docker-project" in (await janitor())[0] and released()
    for hook in (*train.on_crashed_hooks, *train.on_cancellation_hooks):
        await hook(train, FlowRun.model_validate(api.call("GET", f"flow_runs/{flow_run}")), Crashed())
        assert released()
    await janitor()
    assert await janitor() == [] and seatrial("cleanup").stdout == "No dead run holds anything.\n"


async def test_a_secret_comes_from_a_block_and_is_never_stored(light_job, tmp_path, api, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "")
    await Secret(value="s3cr3t-value").asave("some-token", overwrite=True)

    class Telling(SimulatedBackend):
        async def start(self):
            raise SeatrialError(f"{os.environ['SOME_TOKEN']} was refused, being {len(os.environ['SOME_TOKEN'])} long")

    with simulating(Telling):
        with pytest.raises(SetupError, match=r"run\.secrets\.SOME_TOKEN: Prefect has no Secret block"):
            await train(str(light_job), [f"run.dir={tmp_path}", "run.secrets={SOME_TOKEN: other}"])
        with pytest.raises(SeatrialError, match=r"^\[secret\] was refused, being 12 long"):
            await train(str(light_job), [f"run.dir={tmp_path}", "run.secrets={SOME_TOKEN: some-token}"])
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]
    assert "s3cr3t" not in str(api.call("GET", f"flow_runs/{RunFolder(tmp_path).header()['flow_run']}"))
