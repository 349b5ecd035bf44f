"""Schedules, on Prefect's own server, worker and runner. test_ui.py has what their runs look like."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
from prefect.settings import temporary_settings
from typer.testing import CliRunner

from seatrial import SetupError
from seatrial.cli.app import app
from seatrial.runs.processes import find_process
from seatrial.runs.schedules.series import Series
from tests.support.prefect_api import Api
from tests.support.processes import descendants, eventually, gone
from tests.support.runs import ROOT, SEATRIAL
from tests.support.shell import Shell
from tests.support.startup.fork_server import FORKED_COMMAND, PREFECT_PROGRAMS, forking

pytestmark = pytest.mark.slow

PREFECT = [sys.executable, "-m", "prefect"]
OFTEN = "* * * * * */10"
SMALL = ["rollout.tasks_per_step=1", "rollout.group_size=2", "sandbox.type=my_sandbox:Held"]
SMALL += ["trainer.eval_before_train=false", "trainer.eval_max_tasks=1"]
MARKUP = "*a* <b>b `c` [d](e) it's"

USERS_SANDBOX = """
import asyncio
from pathlib import Path

from seatrial.sandboxes.local.environment import LocalSandbox


class Held(LocalSandbox):
    def __init__(self, *args, trial_paths, **kwargs):
        leases = trial_paths.trial_dir.parents[1] / "leases"
        super().__init__(*args, trial_paths=trial_paths, leases_dir=str(leases), **kwargs)

    async def start(self, force_build):
        await super().start(force_build)
        if Path("hold-" + self.session_id.partition("-")[0]).exists():
            Path("held").touch()
            await asyncio.Event().wait()
"""


@pytest.fixture
def project(tmp_path):
    """A working directory with a module of the user's own, and with a name that needs quoting everywhere."""
    folder = tmp_path / MARKUP
    folder.mkdir()
    (folder / "my_sandbox.py").write_text(USERS_SANDBOX)
    return folder


def hold(project, draw):
    """From now on, the sandboxes of this draw hang once they have started, and write the file `held`."""
    for path in [*project.glob("hold-*"), *project.glob("held")]:
        path.unlink()
    if draw is not None:
        (project / f"hold-d{draw:07}").touch()


@contextmanager
def running(command, log, **options):
    with log.open("w") as output, psutil.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                for each in (*descendants(process), process):
                    with suppress(psutil.Error):
                        each.kill()


def invoke(*arguments):
    """Runs a command in this process, which has imported Prefect already."""
    with mock.patch.dict(os.environ):
        return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "--cron", "nightly"], "--cron: 'nightly' is no cron expression"),
        (["deploy", "--pool", "gpus"], "a work pool needs your Prefect server"),
    ],
)
def test_a_wrong_schedule_or_a_missing_server_is_named(light_job, arguments, words):
    with temporary_settings({"PREFECT_API_URL": None}):
        error = invoke(*arguments, light_job).exception
    assert isinstance(error, SetupError) and words in str(error)


def test_serve_starts_its_runs_takes_them_with_it_and_says_what_resumes_them(job, project, new_home, shared_server):
    command = [*SEATRIAL, "serve", str(job), *SMALL, "trainer.max_training_steps=1", "--name", "nightly"]
    log = project / "log"
    env = new_home | FORKED_COMMAND
    hold(project, draw=0)
    with running([*command, "--cron", OFTEN, "--port", "0"], log, env=env, cwd=project) as server:
        assert eventually(lambda: "Log in" in log.read_text(), 180), log.read_text()
        address = re.search(r"UI: (\S+)", log.read_text())[1]
        password = Path(re.search(r"cat (\S+)", log.read_text())[1]).read_text()
        assert password != os.environ["PREFECT_API_AUTH_STRING"]
        api = Api(f"{address}/api".replace("://", f"://{password}@"))
        deployment = api.call("GET", "deployments/name/seatrial-janitor/nightly")["id"]
        janitor = api.call("POST", f"deployments/{deployment}/create_flow_run", name="by hand")["id"]
        assert eventually(lambda: api.has_ended(janitor) and (project / "held").exists(), 300), log.read_text()
        assert api.state(janitor) == "COMPLETED", log.read_text()

        (run_dir,) = project.glob("runs/*")
        (folder,) = Series(run_dir).runs()
        assert api.name_and_tags(folder.header()["flow_run"])[0] == f"train nightly/{folder.path.name[:15]}"
        folder_page = api.artifacts(folder.header()["flow_run"])["folder"]
        children = descendants(server)
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0 and gone(children), log.read_text()
    assert folder.state() == "stopped"
    files = [path for path in project.parent.rglob("*") if path.is_file()]
    assert not [path for path in files if password.encode() in path.read_bytes()]

    assert "same command" not in log.read_text() + folder.log.read_text()
    advice = re.search(r"Stopped by .* while `seatrial serve` is running, or run this on \S+: (.*)", log.read_text())
    assert advice and advice[0] in folder.log.read_text(), log.read_text()
    assert advice[1] in folder_page and shlex.join(["seatrial", "stop", str(folder.path)]) in folder_page
    hold(project, draw=None)
    output = Shell(project.parent, shared_server).run(advice[1])
    assert (folder.state(), folder.steps_done()) == ("completed", 1), output
    assert len(Series(run_dir).runs()) == 1 and "best model" in output


@pytest.mark.timeout(1200)
def test_on_a_worker_a_schedule_fires_a_cancel_releases_and_a_retry_resumes(job, project, shared_server, api):
    series = Series(project / "nightly")
    log = project / "worker.log"

    def history():
        states = "\n".join(api.history(flow_run))
        return f"{states}\n\n{log.read_text()}"

    def rolling_out():
        assert eventually(lambda: (project / "held").exists() or api.has_ended(flow_run), 400), history()
        assert api.state(flow_run) == "RUNNING", history()
        (folder,) = series.runs()
        assert folder.leases.still_open()
        driver = find_process(folder.header()["driver"])
        return folder, [driver, *descendants(driver)]

    api.call("POST", "work_pools/", name="seatrial", type="process", base_job_template=_process_template())
    settings = ["run.dir=nightly", *SMALL, "trainer.max_training_steps=3", "trainer.checkpoint_interval=2"]
    with chdir(project):
        result = invoke("deploy", job, *settings, "--pool", "seatrial", "--cron", OFTEN)
    assert result.exit_code == 0 and result.stdout.count("Deployed") == 3, result.exception
    assert [each["trigger"]["after"] for each in api.read("automations")] == [["prefect.flow-run.heartbeat"]]
    # The shared server has no scheduler of its own, so it is asked for the schedule's next run.
    deployment = api.call("GET", "deployments/name/seatrial-run/job")["id"]
    api.call("POST", f"deployments/{deployment}/schedule", min_runs=1, max_runs=1)
    (flow_run,) = [each["id"] for each in api.read("flow_runs", deployments={"id": {"any_": [deployment]}})]

    hold(project, draw=1)
    env = shared_server | forking(*PREFECT_PROGRAMS) | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    with running([*PREFECT, "worker", "start", "--pool", "seatrial"], log, env=env):
        folder, processes = rolling_out()
        api.cancel(flow_run)
        assert eventually(lambda: api.state(flow_run) == "CANCELLED", 60) and gone(processes), history()
        assert folder.state() == "stopped" and not folder.leases.still_open()
        assert "To resume the run, press Retry on its page in Prefect's UI, or run" in folder.log.read_text()
        # Until it has run the hooks, the worker would cancel a retry too.
        assert eventually(lambda: "Cancelled flow run" in log.read_text(), 120), history()

        hold(project, draw=2)
        api.retry(flow_run)
        folder, processes = rolling_out()
        processes[0].kill()
        assert eventually(lambda: api.state(flow_run) == "CRASHED", 60) and gone(processes), history()
        # After the hooks, the worker reports the crash once more, which would overwrite a retry. Its advice comes last.
        assert eventually(lambda: "flow_runs.worker - Check whether the flow run" in log.read_text(), 120), history()
        assert folder.state() == "interrupted" and folder.steps_done() == 2 and not folder.leases.still_open()
        written = {path: path.stat().st_mtime_ns for path in folder.path.glob("episodes/*.json")}

        hold(project, draw=None)
        api.retry(flow_run)
        eventually(lambda: api.has_ended(flow_run), 400)
    assert api.state(flow_run) == "COMPLETED", history()
    assert [step["step"] for step in folder.steps()] == [1, 2, 3] and len(series.runs()) == 1
    assert written == {path: path.stat().st_mtime_ns for path in written} and len(folder.episode_ids()) == 3 * 2 + 1
    steps = api.steps(flow_run)
    assert not [each for each in steps if each["state_type"] == "RUNNING"]
    tags = {"run:nightly", f"model:{job.parent.name}/model"}
    assert api.name_and_tags(flow_run) == (f"train nightly/{folder.path.name[:15]}", tags)
    assert api.name_and_tags(steps[-1]["id"]) == ("step-3", tags) and api.artifacts(flow_run)["progress"] == 100

    shutil.copy(ROOT / "deployments/prefect.yaml", project)
    command = [*PREFECT, "--no-prompt", "deploy", "--all"]
    subprocess.run(command, env=env | FORKED_COMMAND, cwd=project, check=True, capture_output=True)
    assert {"train", "evaluate", "janitor"} < {each["name"] for each in api.read("deployments")}


def _process_template():
    from prefect.workers.process import ProcessWorker

    return ProcessWorker.get_default_base_job_template()
