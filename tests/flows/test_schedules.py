"""Schedules, on Prefect's own server, worker and runner, and what their runs look like in Prefect's UI."""

import base64
import json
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

from seatrial import SetupError, evaluate
from seatrial.cli.app import app
from seatrial.flows.evaluation import score
from seatrial.flows.run import train
from seatrial.reporting.status import run_status
from seatrial.runs.processes import find_process
from seatrial.runs.schedules.series import Series
from seatrial.tasks.support.markdown import from_log_lines
from tests.support.prefect_api import Api
from tests.support.prefect_ui import forwarded_ui
from tests.support.processes import descendants, eventually, gone
from tests.support.runs import ROOT, SEATRIAL
from tests.support.simulated import simulating, weights_in

pytestmark = pytest.mark.slow

PREFECT = [sys.executable, "-m", "prefect"]
OFTEN = "* * * * * */10"
SMALL = ["rollout.group_size=2", "trainer.eval_before_train=false", "sandbox.type=my_sandbox:Held"]
MARKUP = "*a* <b>b `c` [d](e) it's"
UNTRUSTED = [MARKUP, "# ![a](b.png) <img src=c.png> </p> &amp; http://127.0.0.1/d", "```", "  ```\n  **e**", "| f |"]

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


def name_and_tags(api, flow_run):
    found = api.call("GET", f"flow_runs/{flow_run}")
    return found["name"], set(found["tags"]) - {"auto-scheduled"}


def artifacts(api, flow_run):
    found = api.read("artifacts", flow_runs={"id": {"any_": [flow_run]}})
    data = {each["key"].removeprefix("seatrial-"): each["data"] for each in found}
    assert len(data) == len(found), "steps and retries update an artifact, and add none"
    return data


async def test_each_scheduled_run_has_a_folder_and_goes_on_from_the_last(light_job, tmp_path, api):
    settings = [f"run.dir={tmp_path}", "run.continue_from=last", "trainer.max_training_steps=2", "run.keep_scheduled=1"]
    settings += ["sandbox.type=tests.support.environments:Failing", "sandbox.kwargs={when: d0000000-m00}"]
    with simulating() as backends:
        folders = [await train(str(light_job), settings, scheduled=True)]
        folders.append(await train.with_options(flow_run_name="mine")(str(light_job), settings, scheduled=True))
        assert (await score(str(light_job), settings, checkpoint="best"))["step"] == 2
    first, second = (series := Series(tmp_path)).runs()
    assert [str(first.path), str(second.path)] == folders
    assert weights_in(second.model)[:2] == weights_in(first.model) and second.batch(2).cursor == 12
    assert series.best()["run"] == first.path.name and "The best model stays as it was" in second.log.read_text()
    assert backends[0].waits == [360 * 60] and run_status(tmp_path)["dir"] == folders[1]
    assert name_and_tags(api, second.header()["flow_run"])[0] == "mine"

    data = artifacts(api, first.header()["flow_run"])
    assert data["progress"] == 100 and "1 errored with ConnectionResetError" in data["errors"]
    assert base64.b64decode(re.search(r"base64,(.*)\)", data["reward"])[1]) == first.graph.read_bytes()
    assert [row["step"] for row in json.loads(data["steps"])] == [2, 1] and "best model so far" in data["summary"]
    assert [row["step"] for row in json.loads(data["evaluation"])] == [2, 0]
    assert data["summary"].startswith("<p>There is no clear difference between step 2 and step 0")
    wanted = {"event": {"prefix": ["seatrial."]}, "resource": {"id": [f"seatrial.run.{first.id}"]}, "order": "ASC"}
    assert eventually(lambda: api.read("events", filter=wanted)["total"] == 5)
    events = api.read("events", filter=wanted)["events"]
    assert [each["event"].split(".")[1] for each in events] == ["evaluation", "step", "step", "evaluation", "model"]
    assert events[2]["payload"]["mean_reward"] == first.step(2)["mean_reward"] and events[4]["payload"]["best"]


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


def test_serve_shows_its_runs_takes_them_with_it_and_says_what_resumes_them(job, project, new_home, shared_server):
    command = [*SEATRIAL, "serve", str(job), *SMALL, "trainer.max_training_steps=2", "--name", "nightly"]
    log = project / "log"
    with running([*command, "--cron", OFTEN, "--port", "0"], log, env=new_home, cwd=project) as server:
        assert eventually(lambda: "Log in" in log.read_text(), 180), log.read_text()
        address = re.search(r"UI: (\S+)", log.read_text())[1]
        password = Path(re.search(r"cat (\S+)", log.read_text())[1]).read_text()
        api = Api(f"{address}/api".replace("://", f"://{password}@"))
        deployment = api.call("GET", "deployments/name/seatrial-run/nightly")["id"]
        assert eventually(lambda: list(project.glob("runs/*/scheduled/*/run.json")), 300), log.read_text()
        api.call("POST", f"deployments/{deployment}/pause_deployment")
        (run_dir,) = project.glob("runs/*")
        (first,) = Series(run_dir).runs()
        assert eventually(lambda: first.header().get("flow_run") and api.has_ended(first.header()["flow_run"]), 300)
        assert first.state() == "completed" and api.state(first.header()["flow_run"]) == "COMPLETED", log.read_text()

        with temporary_settings({"PREFECT_API_URL": f"{address}/api", "PREFECT_HOME": new_home["PREFECT_HOME"]}):
            evaluate(job, [f"run.dir={run_dir}"], checkpoint="latest")
        page = from_log_lines(UNTRUSTED)
        api.call(
            "POST",
            "artifacts/",
            key="seatrial-text",
            type="markdown",
            data=page,
            flow_run_id=first.header()["flow_run"],
        )
        with forwarded_ui(address) as ui:
            check_login(ui, password)
            check_run_page(ui, first)

        hold(project, draw=0)
        api.call("POST", f"deployments/{deployment}/create_flow_run", name="by hand")
        assert eventually((project / "held").exists, 300), log.read_text()
        second = Series(run_dir).runs()[1]
        folder_page = artifacts(api, second.header()["flow_run"])["folder"]
        children = descendants(server)
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0 and gone(children), log.read_text()
    assert second.state() == "stopped"
    files = [path for path in project.parent.rglob("*") if path.is_file()]
    assert not [path for path in files if password.encode() in path.read_bytes()]

    assert "same command" not in log.read_text() + second.log.read_text()
    advice = re.search(r"Stopped by .* while `seatrial serve` is running, or run this on \S+: (.*)", log.read_text())
    assert advice and advice[0] in second.log.read_text(), log.read_text()
    assert advice[1] in folder_page and shlex.join(["seatrial", "stop", str(second.path)]) in folder_page
    hold(project, draw=None)
    env = shared_server | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(advice[1], shell=True, cwd=project.parent, env=env, capture_output=True, text=True)
    assert (second.state(), second.steps_done()) == ("completed", 2), result.stdout + result.stderr
    assert len(Series(run_dir).runs()) == 2 and "best model" in result.stdout


def check_login(ui, password):
    ui.page.locator("input[type=password]").wait_for()
    assert ui.page.request.post(f"{ui.address}/api/flow_runs/filter").status == 401
    with ui.page.expect_response(lambda reply: reply.status == 401):
        ui.log_in("seatrial:a guess")
    assert not ui.page.get_by_role("link", name="Runs", exact=True).count()
    ui.log_in(password)


def check_run_page(ui, run):
    name = f"nightly/{run.path.name[:15]}"
    ui.page.get_by_role("link", name="Runs", exact=True).first.click()
    ui.page.get_by_role("link", name=f"eval {name}@2", exact=True).wait_for()
    ui.page.get_by_role("link", name=f"train {name}", exact=True).click()
    lines = [line for line in ui.log(until="step 2/2") if line.startswith("step ")]
    assert [line.split()[:3] for line in lines] == [["step", "1/2", "reward"], ["step", "2/2", "reward"]]
    assert "run:nightly" in ui.page.inner_text("body")

    with ui.artifact("reward") as content:
        assert content.get_by_role("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
        assert "base64" not in ui.page.inner_text("body") and ui.fits(content, 400)
    last = run.evals()[-1]
    with ui.artifact("summary") as content:
        assert f"{last['avg_score']:.3f} ± {last['standard_error']:.3f}" in content.inner_text()
        paths = {each.strip() for each in content.locator("pre").all_inner_texts()}
        assert {str(run.model), str(run.report), str(run.path.parent / "best")} <= paths and ui.fits(content, 400)
    with ui.artifact("text") as content:
        assert [each.rstrip("\n") for each in content.locator("p, pre").all_inner_texts()] == UNTRUSTED
        assert not content.locator(":not(p, pre, pre > code)").count()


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

    hold(project, draw=3)
    env = shared_server | {"PREFECT_WORKER_QUERY_SECONDS": "2"}
    with running([*PREFECT, "worker", "start", "--pool", "seatrial"], log, env=env):
        folder, processes = rolling_out()
        api.cancel(flow_run)
        assert eventually(lambda: api.state(flow_run) == "CANCELLED", 60) and gone(processes), history()
        assert folder.state() == "stopped" and not folder.leases.still_open()
        assert "To resume the run, press Retry on its page in Prefect's UI, or run" in folder.log.read_text()
        # Until it has run the hooks, the worker would cancel a retry too.
        assert eventually(lambda: "Cancelled flow run" in log.read_text(), 120), history()

        hold(project, draw=6)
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
    assert written == {path: path.stat().st_mtime_ns for path in written} and len(folder.episode_ids()) == 3 * 6 + 3
    steps = api.steps(flow_run)
    assert not [each for each in steps if each["state_type"] == "RUNNING"]
    tags = {"run:nightly", f"model:{job.parent.name}/model"}
    assert name_and_tags(api, flow_run) == (f"train nightly/{folder.path.name[:15]}", tags)
    assert name_and_tags(api, steps[-1]["id"]) == ("step-3", tags) and artifacts(api, flow_run)["progress"] == 100

    shutil.copy(ROOT / "deployments/prefect.yaml", project)
    subprocess.run([*PREFECT, "--no-prompt", "deploy", "--all"], env=env, cwd=project, check=True, capture_output=True)
    assert {"train", "evaluate", "janitor"} < {each["name"] for each in api.read("deployments")}


def _process_template():
    from prefect.workers.process import ProcessWorker

    return ProcessWorker.get_default_base_job_template()
