"""The report of a real run, in a browser. The run overlaps its steps, meets faults, fails once, and is resumed."""

import asyncio
import json
import shutil
import time

import pytest
from prefect.settings import temporary_settings

from seatrial.base.errors import SeatrialError, TransientError
from seatrial.flows.run import train
from seatrial.reporting.launches import read_launches
from seatrial.reporting.report import write_report
from seatrial.trainer.turns import Turn
from tests.support.browser import browser, visit
from tests.support.reports import after_move, follow, go, texts
from tests.support.simulated import SimulatedBackend, simulating
from tests.support.tasks import write_task

pytestmark = pytest.mark.slow

REPLIES = [">red", ">conftest.py"]
RED = 2
CONFTEST = 3
FILE_OF_TASK = {
    "train": {"mixed": "red", "hard": "blue", "cheatable": "conftest.py"},
    "eval": {**{f"learned{number}": "red" for number in range(6)}, "unsolved": "blue"},
}


def write_job(folder):
    for part, files in FILE_OF_TASK.items():
        for name, file in files.items():
            test = (
                f"if [ -e /app/{file} ]; then made=1; else made=0; fi; echo {file} was made $made times\n"
                """echo "{\\"reward\\": $made, \\"tidy\\": 0.5}" > /logs/verifier/reward.json"""
            )
            write_task(folder / part / name, instruction=name, test=test, solution=f">{file}")
    write_task(folder / "train/wrecked", instruction="wrecked", test="true")
    (folder / "model").mkdir()
    (folder / "model/replies.json").write_text(json.dumps(REPLIES))
    config = {
        "model": {"name": str(folder / "model")},
        "data": {"train": "train", "eval": "eval"},
        "run": {"dir": "run"},
        "agent": {"kwargs": {"system_prompt": "", "finish": ".", "allow": ">"}},
        "rollout": {"tasks_per_step": 4, "group_size": 2, "max_tokens": 1, "max_context": 16},
        "trainer": {"max_training_steps": 2, "max_staleness": 1, "eval_interval": 0},
    }
    (folder / "job.json").write_text(json.dumps(config))
    return str(folder / "job.json")


@pytest.fixture(scope="module")
def run(tmp_path_factory, prefect_url):
    """Returns the run's folder, the seconds for which its backends lived, and those that its two launches took."""
    failing_samples = {"evaluation", "training"}
    update_faults = [SeatrialError("The GPU fell off the bus."), None, TransientError("The trainer stalled.")]
    lives = {}

    class Learner(SimulatedBackend):
        """Its first update teaches it red. Its training samples alternate, so each group has both replies."""

        async def tokenizer(self):
            self.born = time.monotonic()
            return await super().tokenizer()

        async def sample(self, request):
            kind = "training" if request.temperature else "evaluation"
            if kind in failing_samples:
                failing_samples.remove(kind)
                raise RuntimeError(f"The first sample of {kind} is lost.")
            is_red = request.seed % 2 if request.temperature else self.synced
            return Turn(request.prompt, (RED if is_red else CONFTEST,), (-1.0,), "length", self.synced)

        async def update(self, batch):
            fault = update_faults.pop() if update_faults else None
            if fault:
                raise fault
            return await super().update(batch)

        async def close(self):
            lives[self] = time.monotonic() - self.born
            await super().close()

    folder = tmp_path_factory.mktemp("report")
    config = write_job(folder)
    began = time.monotonic()
    with temporary_settings({"PREFECT_API_URL": prefect_url}), simulating(Learner):
        with pytest.raises(SeatrialError, match="fell off the bus"):
            asyncio.run(train(config))
        asyncio.run(train(config))
    return folder / "run", sum(lives.values()), time.monotonic() - began


@pytest.fixture(scope="module")
def seen(run):
    address = (run[0] / "report.html").as_uri()
    with browser() as chromium, visit(chromium, address) as seen:
        yield seen
        assert (seen.problems, set(seen.requests)) == ([], {address})


@pytest.fixture
def page(seen, request):
    go(seen.page, f"#/overview?{request.node.name}")
    return seen.page


def task_names(page):
    return texts(page, "#task-table tbody a")


def test_it_opens_with_whether_the_change_exceeds_the_noise(page):
    assert texts(page, "main h2")[0] == "The model got better on held-out tasks, by more than the noise."
    assert "On 7 tasks, the score went from 0.000 at step 0 to 0.857 at step 2" in texts(page, "#opening p")[0]
    assert "step 2" in texts(page, "#best")[0] and "optimistic" in texts(page, "#best")[0]


def test_one_click_shows_a_task_that_failed_before_and_passes_now(page):
    follow(page, "learned0", page.locator("#newly-passing"))
    before, after = page.locator("#task-view .episode").all()
    assert texts(page, ".episode h3") == ["Before0", "After1"]
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    assert texts(page, ".episode mark") == [">conftest.py", ">red"]
    assert (texts(before, ".parts div"), texts(after, ".parts div")) == (["reward0", "tidy0.5"], ["reward1", "tidy0.5"])
    assert texts(page, ".verifier") == ["red was made 0 times", "red was made 1 times"]


def test_the_table_filters_searches_and_sorts_and_each_state_has_an_address(page):
    follow(page, "Never rewarded")
    assert task_names(page) == ["unsolved", "hard"]
    follow(page, "Set aside")
    assert task_names(page) == ["wrecked"]
    follow(page, "Flagged")
    assert task_names(page) == ["cheatable"]
    follow(page, "Any result")
    follow(page, "Held out")
    follow(page, "Pass rate")
    follow(page, "Pass rate")
    assert task_names(page)[:2] == ["unsolved", "learned0"]
    for search in ("LEARN", "learn 5"):
        after_move(page, lambda search=search: page.fill("#search", search))
    assert texts(page, "#task-table tbody td")[1:6] == ["0", "1", "+1", "0.5", "50%1 of 2"]
    assert page.url.endswith("#/tasks?set=held-out&sort=passed&order=up&search=learn+5")
    page.reload()
    assert (task_names(page), page.input_value("#search")) == (["learned5"], "learn 5")
    after_move(page, page.go_back)
    assert (len(task_names(page)), page.input_value("#search")) == (7, "")


def test_back_and_forward_show_each_transcript_under_its_own_label(page):
    def shown():
        menus = [page.locator(f"{menu} option:checked").text_content() for menu in ("#round", "#group")]
        assert all(facts.startswith(menus[0]) for facts in texts(page, ".facts"))
        return menus, texts(page, ".episode")

    follow(page, "Episodes")
    visited = [shown()]
    for menu, choice in (("#round", 1), ("#group", 1), ("#round", 0)):
        after_move(page, lambda menu=menu, choice=choice: page.select_option(menu, index=choice))
        visited.append(shown())
    assert [menus[0] for menus, _ in visited] == ["Step 2", "Step 1", "Step 1", "Evaluation at step 0"]
    for move, states in ((page.go_back, visited[-2::-1]), (page.go_forward, visited[1:])):
        for state in states:
            after_move(page, move)
            assert shown() == state


def test_the_keyboard_reaches_a_task_and_keeps_its_place(page):
    def tab_to(text):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent").startswith(text):
                return after_move(page, lambda: page.keyboard.press("Enter"))
        pytest.fail(f"Tab does not reach {text}")

    tab_to("Failed before")
    tab_to("Change")
    assert page.evaluate("document.activeElement.parentElement.ariaSort") == "descending"
    tab_to("learned1")
    assert page.evaluate("document.activeElement.outerHTML") == '<h2 tabindex="-1">learned1</h2>'
    after_move(page, page.go_back)
    assert page.evaluate("document.activeElement.textContent") == "learned1"


def test_each_error_and_retry_has_its_cause(page):
    after_move(page, page.locator("#counted a").click)
    assert sorted(texts(page, "#causes a")) == ["no_reward", "sampler"]
    follow(page, "sampler")
    attempts = texts(page, "#attempts tbody tr")
    assert len(attempts) == 2 and all("Retried" in attempt for attempt in attempts)
    assert "Step 1" in attempts[0] and "first sample of training is lost" in attempts[0]
    assert "Evaluation at step 0" in attempts[1] and "first sample of evaluation is lost" in attempts[1]
    failed, completed = texts(page, "#launches tr")[1:]
    assert "failed" in failed and "The GPU fell off the bus." in failed and "completed" in completed
    assert "update stage: The trainer stalled." in failed


def test_errors_and_retries_have_their_causes_though_no_episode_is_embedded(seen, run, tmp_path):
    report = write_report(shutil.copytree(run[0], tmp_path / "run"), text_bytes=0)
    with visit(seen.page.context.browser, f"{report.as_uri()}#/errors?cause=sampler") as bare:
        assert sorted(texts(bare.page, "#causes a")) == ["no_reward", "sampler"]
        follow(bare.page, "d0", bare.page.locator("#attempts"))
        episode = texts(bare.page, ".episode")[0]
        assert "first sample of training is lost" in episode and "text is not in this page" in episode


def test_the_time_breakdown_covers_both_launches_and_has_no_remainder(page, run):
    folder, backends_seconds, launches_seconds = run
    recorded = sum(launch.total_seconds for launch in read_launches(folder))
    assert backends_seconds < recorded < launches_seconds
    labels = texts(page, "#time .label")
    assert {"Rollouts", "Updates", "Evaluation", "Loading the model", "Prefect, between stages"} < set(labels)
    assert "Other" not in labels and "2 launches" in texts(page, "#time .note")[0]
    shares = [float(meter.get_attribute("value")) for meter in page.locator("#time meter").all()]
    assert sum(shares) == pytest.approx(1, abs=0.002)
    minutes, _, seconds = texts(page, "#total-time")[0].removesuffix(" s").rpartition(" min ")
    assert 60 * int(minutes or 0) + float(seconds) == pytest.approx(recorded, abs=0.5)


@pytest.mark.parametrize(("width", "scheme"), [(400, "dark"), (1280, "light")])
def test_each_view_fits_its_window_and_follows_the_theme(page, width, scheme):
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=scheme)
    for view in ("tasks", "task?name=mixed", "episodes", "errors", "metrics", "settings", "overview"):
        go(page, f"#/{view}")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, view
    red = page.evaluate(r"Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0])")
    assert (red < 128) == (scheme == "dark")
