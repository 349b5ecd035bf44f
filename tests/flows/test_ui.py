"""Two runs of a schedule and an evaluation, as a browser shows them in `seatrial ui` and in their reports."""

import asyncio
import base64
import json
import re
import signal
import subprocess

import httpx
import psutil
import pytest
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import temporary_settings

from seatrial.flows.evaluation import score
from seatrial.flows.run import train
from seatrial.reporting.report import write_report
from seatrial.reporting.status import run_status
from seatrial.runs.folder import RunFolder
from seatrial.runs.schedules.series import Series
from seatrial.tasks.support.markdown import from_log_lines
from seatrial.trainer.turns import Turn
from tests.support.browser import browser, visit
from tests.support.prefect_api import Api, with_new_home
from tests.support.prefect_ui import forwarded_ui
from tests.support.processes import descendants, eventually, gone
from tests.support.reports import follow, texts
from tests.support.runs import SEATRIAL
from tests.support.simulated import SimulatedBackend, simulating, weights_in, write_simulated_job
from tests.support.startup.fork_server import FORKED_COMMAND

pytestmark = pytest.mark.slow

PASSWORD = "me:my password"
MARKUP = "*a* <b>b `c` [d](e) it's"
UNTRUSTED = [MARKUP, "# ![a](b.png) <img src=c.png> </p> &amp; http://127.0.0.1/d", "```", "  ```\n  **e**", "| f |"]


class TwoOfThree(SimulatedBackend):
    """Its greedy reply solves two of the three held-out tasks, so its score differs from that score's error."""

    async def sample(self, request):
        if request.temperature:
            return await super().sample(request)
        return Turn(request.prompt, (2,), (-1.0,), "length", self.synced)


@pytest.fixture(scope="module")
def address(tmp_path_factory, empty_database):
    """That of `seatrial ui`, which keeps a password that the user has chosen, and ends on Ctrl-C."""
    env = with_new_home(tmp_path_factory.mktemp("ui"), empty_database) | FORKED_COMMAND
    env["PREFECT_SERVER_API_AUTH_STRING"] = PASSWORD
    with psutil.Popen([*SEATRIAL, "ui", "--port", "0"], stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            yield server.stdout.readline().removeprefix("UI: ").strip()
            children = descendants(server)
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0 and gone(children)


@pytest.fixture(scope="module")
def api(address):
    return Api(str(httpx.URL(f"{address}/api", username="me", password="my password")))


@pytest.fixture(scope="module")
def series(address, tmp_path_factory):
    """Its folder's path needs quoting everywhere. The user has named the second run, and has scored the best model."""
    project = tmp_path_factory.mktemp("series")
    job = str(write_simulated_job(project / "job", replies=(">red >green", ">blue")))
    folder = project / MARKUP / "nightly"
    settings = [f"run.dir={json.dumps(str(folder))}", "run.continue_from=last", "run.keep_scheduled=1"]
    settings += ["trainer.max_training_steps=2", "rollout.tasks_per_step=1", "rollout.group_size=4"]
    settings += ["sandbox.type=tests.support.environments:Failing", "sandbox.kwargs={when: d0000000-m00}"]
    settings += ["rollout.attempts=1", "rollout.max_error_fraction=0.5"]

    async def run_flows():
        first = await train(job, settings, scheduled=True)
        second = await train.with_options(flow_run_name="mine")(job, settings, scheduled=True)
        assert (await score(job, settings, checkpoint="best"))["step"] == 2
        return [first, second]

    login = {"PREFECT_API_URL": f"{address}/api", "PREFECT_API_AUTH_STRING": PASSWORD}
    EventsWorker.drain_all()  # One that an earlier test has started would send these events to that test's server.
    with temporary_settings(login), simulating(TwoOfThree) as backends:
        folders = asyncio.run(run_flows())
        APILogWorker.drain_all()
        EventsWorker.drain_all()
    assert [str(run.path) for run in Series(folder).runs()] == folders and backends[0].waits == [360 * 60]
    return Series(folder)


@pytest.fixture(scope="module")
def chromium(series):
    """It starts after the runs, because Playwright holds this thread's event loop."""
    with browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def ui(chromium, address):
    with forwarded_ui(chromium, address) as ui:
        ui.page.locator("input[type=password]").wait_for()
        assert ui.page.request.post(f"{ui.address}/api/flow_runs/filter").status == 401
        with ui.page.expect_response(lambda reply: reply.status == 401):
            ui.log_in("me:a guess")
        assert not ui.page.get_by_role("link", name="Runs", exact=True).count()
        ui.log_in(PASSWORD)
        yield ui


@pytest.fixture(scope="module")
def run(series, api):
    """The first run. It gets one more artifact, with text that a model might have written."""
    first = series.runs()[0]
    page = from_log_lines(UNTRUSTED)
    api.call("POST", "artifacts/", key="seatrial-text", type="markdown", data=page, flow_run_id=flow_run_of(first))
    return first


@pytest.fixture(scope="module")
def run_page(ui, run):
    ui.page.get_by_role("link", name="Runs", exact=True).first.click()
    name = f"nightly/{run.path.name[:15]}"
    for other in ("mine", f"eval {name}@2"):
        ui.page.get_by_role("link", name=other, exact=True).first.wait_for()
    ui.page.get_by_role("link", name=f"train {name}", exact=True).first.click()
    return ui


def flow_run_of(folder):
    return folder.header()["flow_run"]


def evaluation_of(series):
    (header,) = series.path.parent.rglob("*-eval/run.json")
    return RunFolder(header.parent)


def test_each_scheduled_run_has_a_folder_and_goes_on_from_the_last(series):
    first, second = series.runs()
    inherited = weights_in(first.model)
    assert inherited and weights_in(second.model)[: len(inherited)] == inherited and second.batch(2).cursor == 4
    assert series.best()["run"] == first.path.name and "The best model stays as it was" in second.log.read_text()
    assert run_status(series.path.parent)["dir"] == str(second.path)


def test_runs_steps_and_evaluations_share_their_tags(series, run, api):
    flow_runs = [*map(flow_run_of, [*series.runs(), evaluation_of(series)]), api.steps(flow_run_of(run))[-1]["id"]]
    for flow_run in flow_runs:
        assert api.name_and_tags(flow_run)[1] == {"run:nightly", "model:job/model"}


def test_the_artifacts_and_the_events_have_the_runs_figures(run, api):
    data = api.artifacts(flow_run_of(run))
    assert data["progress"] == 100 and "1 errored with ConnectionResetError" in data["errors"]
    assert base64.b64decode(re.search(r"base64,(.*)\)", data["reward"])[1]) == run.graph.read_bytes()
    assert [row["step"] for row in json.loads(data["steps"])] == [2, 1]
    assert [row["step"] for row in json.loads(data["evaluation"])] == [2, 0]
    wanted = {"event": {"prefix": ["seatrial."]}, "resource": {"id": [f"seatrial.run.{run.id}"]}, "order": "ASC"}
    assert eventually(lambda: api.read("events", filter=wanted)["total"] == 5)
    events = api.read("events", filter=wanted)["events"]
    assert [each["event"].split(".")[1] for each in events] == ["evaluation", "step", "step", "evaluation", "model"]
    assert events[2]["payload"]["mean_reward"] == run.step(2)["mean_reward"] and events[4]["payload"]["best"]


def test_a_run_is_found_by_its_name_and_its_log_has_a_line_for_each_step(run_page):
    lines = [line for line in run_page.log(until="step 2/2") if line.startswith("step ")]
    assert [line.split()[:3] for line in lines] == [["step", "1/2", "reward"], ["step", "2/2", "reward"]]
    assert "run:nightly" in run_page.page.inner_text("body")


def test_the_graph_is_an_image_with_no_line_of_base64(run_page):
    with run_page.artifact("reward") as content:
        assert content.get_by_role("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
        assert "base64" not in run_page.page.inner_text("body") and run_page.fits(content, 400)


def test_the_summary_has_standard_errors_a_verdict_and_paths_that_can_be_used(run_page, run):
    with run_page.artifact("summary") as content:
        assert "0.667 ± 0.333" in content.inner_text()
        assert content.inner_text().count("no clear difference") == 1 and "best model so far" in content.inner_text()
        paths = {each.strip() for each in content.locator("pre").all_inner_texts()}
        assert {str(run.model), str(run.report), str(run.path.parent / "best")} <= paths
        assert run_page.fits(content, 400)


def test_each_evaluation_has_its_standard_error(run_page):
    with run_page.artifact("evaluation") as content:
        assert content.inner_text().count("0.667 ± 0.333") == 2


def test_text_stays_text_in_an_artifact(run_page):
    with run_page.artifact("text") as content:
        assert [each.rstrip("\n") for each in content.locator("p, pre").all_inner_texts()] == UNTRUSTED
        assert not content.locator(":not(p, pre, pre > code)").count()


def test_the_series_report_has_both_runs_in_one_graph_and_the_best_model(chromium, series):
    first, second = series.runs()
    with visit(chromium, write_report(series.path.parent).as_uri(), width=400) as seen:
        page = seen.page
        assert re.search("at step 0 of run 1 to .* at step 2 of run 2", texts(page, "#opening p")[0])
        assert page.locator("#reward .dot").count() == 4
        assert page.locator("#reward .score").count() == len(first.evals() + second.evals())
        assert texts(page, "#best")[0].startswith("The best model is that of run 1")
        assert texts(page, "#series .command") == [str(series.best_model)]
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.locator("#series .scroll").evaluate("table => table.scrollWidth <= table.clientWidth")
        page.get_by_role("link", name=second.path.name).click()
        assert page.inner_text("h1") == second.path.name and not seen.problems


def test_an_evaluations_report_has_its_score_and_its_tasks(chromium, series):
    with visit(chromium, write_report(evaluation_of(series).path).as_uri()) as seen:
        assert texts(seen.page, "#opening h2") == ["The score is 0.667 on 3 tasks, with a standard error of 0.333."]
        follow(seen.page, "Tasks")
        assert sorted(texts(seen.page, "#task-table tbody a")) == ["blue2", "green1", "red0"] and not seen.problems
