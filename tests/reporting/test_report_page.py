"""The report of made-up records, in a real browser. tests/flows/test_report.py has that of a real run."""

import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from seatrial.cli.app import app
from seatrial.reporting.report import write_report
from tests.support.browser import browser, visit
from tests.support.recorded import Recorded, chat, played, turn
from tests.support.reports import after_move, exact_texts, follow, go, texts

MARKUP = (
    "</script><script>window.ran=1</script><!--<script></pre></title></style></select>"
    "<img id=planted src=planted.png onerror='window.ran=1'>\"' onmouseover='window.ran=1' &lt; {{ 7 * 7 }}"
)
HOSTILE = MARKUP + "\x00\x1b[2J\r\u202e\u2028é😀"
SHOWN = MARKUP + r"\x00\x1b[2J\r\u202e\u2028" + "é😀"


@pytest.fixture(scope="module")
def chromium():
    with browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    run = Recorded(tmp_path_factory.mktemp("run"), model="a-long-name-" * 8)
    run.add_eval(0, [played(0.0, task="a")], [played(1.0, task="b")])
    run.add_step([played(1.0, chat("old", "same"), task="tied")] * 2)
    best = chat("line\n" * 30 + "Find it. ", "grep", " hit ", "submit")
    branched = (
        turn("Find it. ", "<think>hm</think>ls"),
        turn("Find it. ls none ", "grep"),
        turn("Sum", "gi", "length"),
    )
    run.add_step(
        [played(1.0, task="narrow"), played(0.5, task="narrow")],
        [
            played(0.0, branched, task="wide"),
            played(None, chat("Find it. ", "lost"), detail="the sandbox died"),
            played(3.0, best),
            played(2.0, chat("w" * 500, "hidden"), masked=True),
        ],
        entropy=0.5,
    )
    run.add_eval(2, [played(2.0, task="a")], [played(2.0, task="b")])
    return write_report(run.path).as_uri()


def test_best_and_worst_stand_side_by_side_with_exactly_their_sampled_tokens_marked(chromium, report):
    with visit(chromium, f"{report}#/episodes") as seen:
        best, worst = seen.page.locator(".episode").all()
        assert texts(seen.page, ".episode h3") == ["Best3", "Worst0"]
        assert best.bounding_box()["y"] == worst.bounding_box()["y"]
        assert texts(best, "mark") == texts(best, "mark.raised") == ["grep", "submit"]
        assert "".join(exact_texts(best, "pre")) == "line\n" * 30 + "Find it. grep hit submit"
        assert texts(worst, "mark") == texts(worst, "mark.lowered") == ["<think>hm</think>ls", "grep", "gi"]
        assert exact_texts(worst, ".context") == ["Find it. ", "ls none ", "Sum"]
        assert texts(worst, ".branch") == ["Branch: goes on from the first 9 tokens of turn 1", "Branch: a new context"]
        assert texts(worst, ".about")[-1] == "Turn 3 · 2 tokens · cut short"
        assert (seen.requests, seen.problems) == ([report], [])


def test_the_controls_reach_other_members_groups_and_steps(chromium, report):
    with visit(chromium, f"{report}#/episodes") as seen:
        page = seen.page
        best, worst = page.locator(".episode").all()
        folded = best.locator(".window").bounding_box()["height"]
        best.get_by_text("Show the whole context").click()
        assert best.locator(".window").bounding_box()["height"] > 2 * folded
        follow(page, "2", best)
        follow(page, "error", worst)
        assert texts(page, ".episode .training") == ["Not trained: masked", "Not trained: errored"]
        assert texts(page, ".episode mark.idle") == ["hidden", "lost"]
        assert texts(worst, ".detail") == ["the sandbox died"]
        after_move(page, lambda: page.select_option("#group", label="narrow · reward 0.5 to 1"))
        assert texts(page, ".episode .training") == ["Trained, advantage +0.707", "Trained, advantage -0.707"]
        go(page, "#/episodes?round=step-1")
        assert texts(page, ".episode .training") == ["Not trained: no advantage"] * 2

        go(page, "#/task?name=a&left=e000002-t00000-m00-a1&right=d0000000-m00-a1")
        assert texts(page, ".episode h3") == ["After2", "After2"], "a title follows its episode, and not its side"
        go(page, "#/episodes?group=none")
        assert texts(page, ".empty") == ["This page does not list that step or episode."]
        go(page, "#/tasks?show=__proto__&sort=x&page=-3&set=%")
        assert texts(page, ".row-count") == ["0 tasks"]

        go(page, "#/constructor")
        assert texts(page, "#held-out :is(b, p)") == ["2 ± 0", "+1.5 since step 0"]
        plot = page.locator("#reward .plot")
        plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 50})
        assert exact_texts(plot, ".cursor span") == ["Step 2\nReward 1.3\nMoving mean 1.15\nHeld out 2 ± 0"]
        plot.press("ArrowLeft")
        assert texts(plot, ".cursor span")[0].startswith("Step 1")
        assert (seen.requests, seen.problems) == ([report], [])


def test_a_long_table_has_pages_and_a_missing_text_says_how_to_get_it(chromium, tmp_path):
    run = Recorded(tmp_path / "my run")
    run.add_step(*([played(1.0, task=f"it's {number}")] for number in range(52)))
    with visit(chromium, f"{write_report(run.path, text_bytes=1).as_uri()}#/tasks?sort=name&order=up") as seen:
        page = seen.page
        follow(page, "Next")
        assert texts(page, "#task-table tbody a") == ["it's 50", "it's 51"]
        follow(page, "it's 51")
        assert "This episode's text is not in this page" in texts(page, ".episode")[0]
        command = shlex.split(texts(page, ".command")[0])
        assert CliRunner().invoke(app, command[1:]).exit_code == 0
        page.reload()
        assert (texts(page, ".episode mark"), seen.problems) == (["A"], [])


def test_a_run_folder_of_format_1_has_every_view(chromium, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/run", tmp_path / "run")
    with visit(chromium, write_report(folder).as_uri()) as seen:
        page = seen.page
        assert "from 0.000 at step 0 to 1.000 at step 3" in texts(page, "#opening p")[0]
        assert texts(page, "#time .label") == ["Rollouts", "Evaluation", "Updates", "Weight sync"]
        follow(page, "red0", page.locator("#newly-passing"))
        assert (texts(page, ".episode h3"), texts(page, ".episode mark")) == (["Before0", "After1"], ["?", ">red;"])
        expected = {
            "Tasks": "3 tasks",
            "Episodes": "Trained, advantage +",
            "Errors": "No rollout errored, and none was retried.",
            "Metrics": "Entropy",
            "Settings": "trainer.learning_rate",
        }
        for view, words in expected.items():
            follow(page, view)
            assert words in texts(page, ".view")[0]
        assert not seen.problems


def test_hostile_text_stays_text_and_no_request_leaves_the_page(chromium, tmp_path):
    run = Recorded(tmp_path / "<img id=planted src=planted.png>", model=HOSTILE, agent={"kwargs": {HOSTILE: HOSTILE}})
    text = {"turns": chat(HOSTILE, HOSTILE), "task": HOSTILE, "detail": HOSTILE + "\ud800"}
    for _ in range(3):
        members = [played(0.0, **text), played(None, cause=HOSTILE, **text)]
        members[0]["outcome"].rewards[HOSTILE] = 1
        run.add_step(members, rewards={HOSTILE: 1})
    log = run.trials / "d0000000-m00-a1/verifier/test-stdout.txt"
    log.parent.mkdir(parents=True)
    log.write_text(HOSTILE)
    run.close("failed", HOSTILE)
    report = write_report(run.path).as_uri()
    with visit(chromium, report, bypass_csp=True, width=400) as seen:  # The escaping must hold without the policy.
        page = seen.page
        assert exact_texts(page, "#failure pre") == [SHOWN]
        follow(page, "</script>", page.locator("#never-rewarded"))
        assert exact_texts(page, ".episode mark") == exact_texts(page, ".episode .context") == [SHOWN] * 2
        assert exact_texts(page, ".verifier") == exact_texts(page, ".title h2") == [SHOWN]
        assert exact_texts(page, ".detail") == [SHOWN + r"\ud800"] * 2
        for view in ("tasks", "episodes", "errors", "metrics", "settings", "overview"):
            go(page, f"#/{view}")
            assert SHOWN in page.text_content(f"#{view}-view")
            assert page.evaluate("document.documentElement.scrollWidth") <= 400, view
        assert page.title() == f"{run.path.name} · Seatrial"
        assert page.locator("#planted, [onmouseover], [onerror]").count() == 0
        assert (page.locator("script").count(), page.evaluate("window.ran")) == (3, None)
        assert (seen.requests, seen.problems) == ([report], [])


def test_the_policy_refuses_markup_that_got_in_anyway(chromium, report):
    with visit(chromium, report) as seen:
        with seen.page.expect_console_message(lambda message: "inline event handler" in message.text):
            seen.page.evaluate(
                "markup => document.body.insertAdjacentHTML('beforeend', markup)", MARKUP[MARKUP.index("<img") :]
            )
        assert seen.page.evaluate("window.ran") is None
        assert any("planted.png" in problem and "default-src 'none'" in problem for problem in seen.problems)
