import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from seatrial.base.errors import SetupError, remember_secret
from seatrial.base.files import write_json
from seatrial.reporting.frames import open_run
from seatrial.reporting.report import reward_graph, write_report
from seatrial.reporting.report.charts.plots import make_plot
from seatrial.reporting.report.episodes import page_data
from seatrial.reporting.step_log import log_step
from seatrial.runs.episodes import Episode
from seatrial.runs.schedules.series import Series
from seatrial.trainer.turns import TextTurn, Turn, TurnText
from tests.support.recorded import Recorded, chat, played
from tests.support.reports import embedded_json


def page_of(run, *tasks):
    return " ".join(write_report(run.path, tasks).read_text().split())


def embedded(run, *tasks, **options):
    return embedded_json(write_report(run.path, tasks, **options), "texts")


def task_rows(path):
    return {task["name"]: task for task in embedded_json(write_report(path), "data")["tasks"]}


def first_turns(run):
    return embedded(run)["d0000000-m00-a1"]["turns"]


def opening(path):
    return " ".join(re.search('id="opening".*?>(.*?)</div>', write_report(path).read_text(), re.DOTALL)[1].split())


def times(run):
    return re.findall(
        r'"label">([^<]+)</span> <b>([^<]+)', page_of(run).partition('id="time"')[2].partition("</ul>")[0]
    )


def causes(run):
    return re.findall(r'cause=\w+">(\w+)</a><td class="number">(\d+)<td class="number">(\d+)', page_of(run))


def evaluation(rewards):
    return [[played(reward, task=f"t{number}")] for number, reward in enumerate(rewards)]


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def percent(text):
    return float(text.removesuffix("%"))


def test_the_graph_draws_rewards_their_mean_and_error_bars_where_its_axis_says(tmp_path):
    run = Recorded(tmp_path)
    for reward in (0.0, 3.0, None, 3.0, 6.0):
        run.add_step([played(reward)])
    run.add_eval(5, [played(1.0, task="a")], [played(5.0, task="b")])
    svg = ElementTree.fromstring(reward_graph(run)).find("{*}svg")
    ticks = {percent(each.get("y")): float(each.text) for each in svg.findall("{*}text[@text-anchor='end']")}

    def value(height):
        return round(ticks[100] + (ticks[0] - ticks[100]) * (100 - percent(height)) / 100, 2)

    def line(kind):
        points = svg.find(f".//{{*}}polyline[@class='{kind}']").get("points").split()
        return [(float(x) / 20, value(y)) for x, y in (point.split(",") for point in points)]

    assert line("raw") == [(1, 0), (2, 3), (4, 3), (5, 6)]
    assert line("line") == [(1, 0), (2, 1.5), (4, 2), (5, 4)]
    bar = svg.find("{*}line[@class='bar']")
    assert (bar.get("x1"), value(bar.get("y1")), value(bar.get("y2"))) == ("100.0%", 1, 5)


@given(st.lists(st.floats(-1e15, 1e15) | st.sampled_from([0, 1, 1 + 1e-15, 0.35]), min_size=1, max_size=5))
def test_any_values_fit_their_axis(values):
    drawn = make_plot(list(enumerate(values, 1)))
    assert all(0 <= drawn.y.percent(value) <= 100 for value in values)
    assert 2 <= len(drawn.y.ticks) <= 9


def test_a_run_with_no_steps_has_a_report_while_it_runs(tmp_path):
    run = Recorded(tmp_path)
    before = set(tmp_path.iterdir())
    assert "No step has a reward yet" in write_report(tmp_path).read_text()
    assert {path.name for path in set(tmp_path.iterdir()) - before} == {"report.html", "reward_graph.svg"}
    assert (tmp_path / "reward_graph.svg").read_text() == reward_graph(run)
    assert run.state() == "running"


def test_steps_may_lack_any_metric(tmp_path):
    run = Recorded(tmp_path)
    run.record_step({"step": 1})
    run.record_step({"step": 2, "mean_reward": None, "entropy": None, "errors": None, "sampler_idle": 0.25})
    run.record_eval({"step": 1, "avg_score": None})
    run.record_eval({"step": 2, "avg_score": 1})
    assert "sampler_idle" in write_report(tmp_path).read_text()


def test_a_new_metric_gets_a_chart_or_else_is_listed_as_a_constant(tmp_path):
    run = Recorded(tmp_path)
    run.add_step([played(1.0)], my_metric=6, level=5)
    run.add_step([played(1.0)], my_metric=7, level=5, mine={"nested": 3})
    page = page_of(run)
    charts = dict(re.findall(r"<figcaption><span>(.*?)</span><b .*?>(.*?)</b>", page))
    assert (charts["my_metric"], charts["mine.nested"]) == ("7", "3")
    assert "level" not in charts and "<dt>level</dt><dd>5</dd>" in page


def test_an_evaluation_alone_is_reported_in_its_side_folder_so_that_a_run_can_still_begin(tmp_path):
    side = Recorded(tmp_path / "side" / "1-eval")
    side.add_eval(0, [played(1.0)], [played(0.0)])
    side.close("completed")
    assert write_report(tmp_path) == side.path / "report.html"
    assert len(embedded(side)) == 2 and "The score is 0.000 on one task" in opening(tmp_path)
    Recorded(tmp_path)


def test_what_cannot_be_read_or_written_is_refused(tmp_path):
    with pytest.raises(SetupError, match="is not a run folder"):
        write_report(tmp_path)
    run = Recorded(tmp_path)
    run.add_step([played(1.0)])
    (tmp_path / "report.html").mkdir()
    with pytest.raises(SetupError, match=r"report\.html cannot be written"):
        write_report(tmp_path)
    assert not list(tmp_path.glob(".*partial"))
    (tmp_path / "steps" / "000001.json").write_text("{")
    with pytest.raises(SetupError, match="has a record that cannot be read"):
        write_report(tmp_path)


def test_the_errors_of_a_step_that_failed_are_counted_once(tmp_path):
    run = Recorded(tmp_path)
    run.add_step([played(1.0), played(None, cause="no_reward")])
    run.add_group("d0000001", [played(None, cause="sampler")])
    run.add_draw([played(None, cause="no_reward", attempt=2), played(None, cause="no_reward", detail="it is empty")])
    assert causes(run) == [("no_reward", "3", "0"), ("sampler", "0", "1")]
    assert "it is empty" in page_of(run).partition('id="causes"')[2].partition("</table>")[0]


def test_a_long_message_keeps_its_start_and_its_end(tmp_path):
    run = Recorded(tmp_path)
    run.add_step([played(None, detail="Start" + "x" * 900 + "End")])
    assert re.search("<code>Startx+ … x+End</code>", page_of(run))


def test_failures_of_the_verifier_and_retries_are_counted_even_if_their_files_are_gone(tmp_path):
    run = Recorded(tmp_path)
    run.add_step([played(1.0), played(None, cause="no_reward")], broke_verifier=3, retries={"sandbox": 2})
    assert "no reward 4 times. 3 of those episodes were graded 0, and 1 are errors" in page_of(run)
    assert causes(run) == [("sandbox", "0", "2"), ("no_reward", "1", "0")]


def test_an_error_has_its_cause_and_message_though_no_episode_is_embedded(tmp_path):
    run = Recorded(tmp_path)
    run.add_group("d0000000", [played(None, cause="sampler", detail="It died."), played(1.0)])
    run.add_step([played(1.0, attempt=2), played(0.0, attempt=2)])
    run.add_eval(1, [played(None, cause="sandbox", detail="No room.")])
    assert embedded(run, text_bytes=0) == {}
    failures = embedded_json(run.report, "data")["failures"]
    assert [(each["episode"], each["cause"], each["wasRetried"], each["detail"][:8]) for each in failures] == [
        ("e000001-t00000-m00-a1", "sandbox", False, "No room."),
        ("d0000000-m01-a1", "stale", True, "Its weig"),
        ("d0000000-m00-a1", "sampler", True, "It died."),
    ]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ([0] * 8, [1] * 8, "got better on held-out tasks, by more than the noise"),
        ([1] * 8, [0] * 8, "got worse"),
        ([0, 1] * 4, [1, 0, 1, 1] * 2, "does not exceed the noise"),
        ([0] * 3, [1] * 3, "at least 6 tasks"),
        ([0, None], [None, 1], "share no scored task"),
    ],
)
def test_the_opening_says_whether_the_change_exceeds_the_noise(tmp_path, before, after, words):
    run = Recorded(tmp_path)
    run.add_eval(0, *evaluation(before))
    run.add_step([played(1.0)])
    assert "Nothing shows yet" in opening(tmp_path)
    run.add_eval(1, *evaluation(after))
    assert words in opening(tmp_path)


@pytest.mark.parametrize(("curriculum", "words"), [(False, "training reward rose"), (True, "Nothing shows yet")])
def test_without_evaluations_the_opening_goes_by_a_comparable_training_reward(tmp_path, curriculum, words):
    run = Recorded(tmp_path, rollout={"curriculum": curriculum})
    for step in range(1, 9):
        run.record_step({"step": step, "mean_reward": step / 10})
    assert words in opening(tmp_path)


def test_a_training_task_is_compared_on_its_first_and_last_unaided_group(tmp_path):
    run = Recorded(tmp_path)
    for rewards in ({"up": 0.0, "part": 0.0, "down": 2.0, "stuck": 0.0}, {"up": 2.0, "part": 1.0, "down": 0.0}):
        run.add_step(*([played(reward, task=task), played(0.0, task=task)] for task, reward in rewards.items()))
    run.add_step([played(2.0, task="stuck", prefix_turns=1)], [played(1.0, task="small")], passed=["d0000008-m00-a1"])
    rows = task_rows(tmp_path)
    assert {name: row["tags"] for name, row in rows.items()} == {
        "up": ["newly-passing", "gained"],
        "part": ["gained"],
        "down": ["newly-failing", "lost"],
        "stuck": ["never-rewarded", "aided"],
        "small": ["always-passed"],
    }
    assert [rows["up"][name] for name in ("change", "passes", "graded")] == [1, 1, 4]
    assert rows["up"]["pair"] == ["d0000000-m01-a1", "d0000004-m00-a1"]
    assert ">up</a> <span>training · 0 → 1</span>" in page_of(run)


def test_a_schedules_report_has_the_whole_series_and_its_best_model(tmp_path):
    runs = [Recorded(tmp_path / "scheduled" / name) for name in ("1-a", "2-b", "3-torn", "4-stopped")]
    for run, (before, after) in zip(runs, [(0.0, 0.5), (0.5, 1.0)], strict=False):
        run.add_eval(0, *evaluation([before] * 8))
        run.add_step([played(after), played(0.0)])
        run.add_eval(1, *evaluation([after] * 8))
    for run in runs:
        run.close("stopped")
    (runs[2].path / "run.json").write_text("{")
    Series(tmp_path).record_best(runs[1], {})
    page = write_report(tmp_path)
    assert page == tmp_path / "scheduled/report.html" == write_report(tmp_path / "scheduled")
    assert "from 0.000 at step 0 of run 1 to 1.000 at step 1 of run 2" in opening(tmp_path)
    assert task_rows(tmp_path)["t0"]["pair"] == ["run1/e000000-t00000-m00-a1", "run2/e000001-t00000-m00-a1"]
    series = " ".join(page.read_text().partition('id="series"')[2].partition("</table>")[0].split())
    assert "that of run 2, which scored 1 on 8" in series and "optimistic" in series and "unreadable" in series
    graph = ElementTree.parse(page.with_name("reward_graph.svg")).getroot()
    assert len(graph.findall(".//{*}line[@class='divider']")) == 2
    assert len(graph.find("{*}svg").findall("{*}circle[@class='score']")) == 4


def test_the_time_of_steps_from_before_the_record_of_launches_is_counted_once(tmp_path):
    run = Recorded(tmp_path)
    run.add_eval(0, [played(1.0)])
    run.add_step([played(1.0)])
    assert times(run) == [("Rollouts", "3.0 s"), ("Evaluation", "2.0 s"), ("Updates", "1.0 s")]
    run.add_step([played(1.0)])
    run.add_eval(2, [played(1.0)])
    launch = {"started": 0, "steps_before": 1, "evals_before": 1, "seconds": {"roll out": 4, "provision": 5}}
    write_json(run.path / "launches.json", [launch, launch | {"steps_before": 2, "seconds": {"evaluate": 2}}])
    assert times(run) == [
        ("Rollouts", "7.0 s"),
        ("Loading the model", "5.0 s"),
        ("Evaluation", "4.0 s"),
        ("Updates", "1.0 s"),
    ]
    assert "timed only its steps" in page_of(run) and "interrupted" in page_of(run).partition('id="launches"')[2]


def test_a_served_models_turns_are_shown_from_their_text(tmp_path):
    run = Recorded(tmp_path)
    run.add_eval(0, [played(1.0, (TextTurn(TurnText("user: " + "x" * 40_000, "ls"), 9, 2, "stop"),))])
    ((turn,),) = [episode["turns"] for episode in embedded(run).values()]
    head, left_out, tail = turn["context"]
    assert (head[:7], len(head) + left_out + len(tail), turn["sampled"]) == ("user: x", 40_006, ["ls"])


def test_the_verifiers_output_is_its_end_and_never_a_linked_file(tmp_path):
    run = Recorded(tmp_path / "run")
    run.add_step([played(1.0)] * 3)
    logs = [run.trials / f"d0000000-m0{member}-a1/verifier/test-stdout.txt" for member in range(2)]
    for log in logs:
        log.parent.mkdir(parents=True)
    logs[0].write_bytes(b"x" * 100_000 + b"\xff\r\n\x1b[32m2 passed\x1b[0m\r\n")
    (tmp_path / "private").write_text("not for the page")
    logs[1].symlink_to(tmp_path / "private")
    long, linked, pruned = (episode["verifier"] for _, episode in sorted(embedded(run).items()))
    assert (long[-11:], len(long) < 3100, linked, pruned) == ("x\ufffd\n2 passed", True, "", None)


def test_the_index_is_reused_and_survives_damage_and_an_episode_that_is_run_anew(tmp_path):
    run = Recorded(tmp_path)
    run.add_step([played(1.0, task="kept")])
    run.add_draw([played(0.0, task="repaired")])
    (run.path / "episodes/d0000009-m00-a1.json").write_text("{")
    assert "cannot be read, and are left out: 1" in page_of(run)
    with (run.path / ".episodes.jsonl").open("a") as index:
        index.write('\n[["torn')
    (run.path / "episodes/d0000001-m00-a1.json").rename(run.path / "outdated.json")
    run.add_group("d0000001", [played(1.0, task="repaired")])
    (run.path / "episodes/d0000000-m00-a1.json").write_text("")  # The same file, so it is not read for its reward.
    assert {name: row["mean"] for name, row in task_rows(tmp_path).items()} == {"kept": 1, "repaired": 1}


def test_flagged_episodes_are_listed_and_logged_with_their_files_as_text(tmp_path, caplog):
    run = Recorded(tmp_path)
    run.add_step([played(1.0), played(0.0)])
    assert 'id="flagged"' not in write_report(tmp_path).read_text()
    members = [played(1.0), played(0.0), played(1.0)]
    for member, path in zip(members, ["tests/<b>\x1b.py", "tests/unrewarded.py"], strict=False):
        member["outcome"].touched_tests.append(path)
    run.add_step(members)
    notice = write_report(tmp_path).read_text().partition('id="flagged"')[2].partition("</aside>")[0]
    assert re.findall(r"<tr><td><a .*?>([\w-]+)<.*<code>(.*)</code>", notice) == [
        ("d0000001-m00-a1", "tests/&lt;b&gt;\\x1b.py")
    ]
    log_step(run, run.step(2), 2)
    assert "d0000001-m00-a1 changed 'tests/<b>\\x1b.py'" in caplog.text
    opened = open_run(tmp_path)
    assert list(opened.steps["flagged"]) == [0, 1]
    assert list(opened.episodes["flagged"]) == [False, False, True, False, False]


def test_a_hackable_task_that_was_left_out_is_shown_with_its_command(tmp_path):
    run = Recorded(tmp_path)
    broken = [{"name": f"a{number}", "verdict": "flaky", "detail": "", "command": None} for number in range(60)]
    hackable = {"name": "sum", "verdict": "hackable", "detail": "It pays 1.", "command": "echo '<b>' > /app/x"}
    write_json(run.left_out, {"tasks": [*broken, hackable]})
    rows = task_rows(tmp_path)
    assert len(rows) == 61 and all(row["tags"] == ["set-aside"] for row in rows.values())
    assert (
        rows["sum"]["setAside"].endswith("hackable. It pays 1.") and rows["sum"]["paidCommand"] == hackable["command"]
    )


def test_only_episodes_that_moved_the_weights_count_as_trained(tmp_path):
    run = Recorded(tmp_path)
    run.add_step([played(9.0, masked=True), played(2.0), played(1.0), played(0.0), played(None)])
    run.add_step([played(1.0), played(0.0)], optimizer_steps=0, non_finite_steps=1)
    run.add_eval(2, [played(1.0), played(0.0)])
    run.add_draw([played(1.0)])
    assert [episode["idle"] for _, episode in sorted(embedded(run).items())] == [
        *["masked", "", "no advantage", "", "errored"],
        *["the update was skipped"] * 2,
        "in no finished step",
        *["an evaluation"] * 2,
    ]


def test_text_comes_from_the_tokenizer_of_the_run_then_of_the_model_and_else_ids_are_shown(tmp_path):
    run = Recorded(tmp_path)
    run.add_step([played(1.0, (Turn((0,), (1, 7, 0), None, "stop", 0),))])
    words = Tokenizer(models.WordLevel({"▁say": 0, "▁it": 1}))
    words.decoder = decoders.Metaspace()
    run.model.mkdir()
    words.save(str(run.model / "tokenizer.json"))
    assert first_turns(run)[0]["sampled"] == ['"(!']
    (tmp_path / "tokenizer.json").unlink()
    assert first_turns(run)[0]["sampled"] == [" it<token 7> say"]
    (run.model / "tokenizer.json").write_text("torn")
    assert first_turns(run)[0]["sampled"] == ["1 7 0 "]


def test_a_secret_that_this_process_knows_is_hidden(tmp_path):
    remember_secret(secret := "made-up-for-the-report")
    run = Recorded(tmp_path)
    run.add_step([played(1.0, chat(secret, secret)), played(None, detail=secret)])
    run.close("failed", secret)
    assert secret not in write_report(tmp_path).read_text()


def test_a_long_episode_keeps_its_short_parts_whole_and_says_what_it_leaves_out(tmp_path):
    run = Recorded(tmp_path)
    run.add_step([played(1.0, chat("<" + "x" * 20_000 + ">", "first", *["next", "reply"] * 119))])
    turns = first_turns(run)
    assert [turn["number"] for turn in turns] == [*range(1, 51), *range(71, 121)]
    assert {(*turn["context"], *turn["sampled"], turn["branch"]) for turn in turns[1:]} == {("next", "reply", None)}
    head, left_out, tail = turns[0]["context"]
    assert (head[0], tail[-1], len(head) + left_out + len(tail)) == ("<", ">", 20_002)
    assert len(head + tail) + 5 + 99 * 9 == 8000


def test_a_large_run_embeds_examples_for_each_question_and_then_the_task_that_is_asked_for(tmp_path, monkeypatch):
    run = Recorded(tmp_path)
    run.add_eval(0, *evaluation([0.0] * 60 + [1.0] * 40))
    run.add_step([played(1.0), played(0.0)])
    run.add_eval(1, *evaluation([1.0] * 30 + [0.0] * 60 + [1.0] * 10))
    parsed, parse = [], Episode.from_json
    monkeypatch.setattr(Episode, "from_json", lambda values: parsed.append(1) or parse(values))
    monkeypatch.setattr(page_data, "MOST_TASKS", 40)
    monkeypatch.setattr(page_data, "MOST_REWARDS", 60)

    def with_text(*tasks):
        shown = embedded(run, *tasks, text_bytes=12_000)
        data = embedded_json(run.report, "data")
        assert (len(data["tasks"]), data["taskCount"]) == (40, 101) and len(shown) < len(data["groupRows"]) <= 60
        return {task["name"] for task in data["tasks"] if task["hasText"]}

    first = with_text()
    assert {"t0", "t1", "t30", "t60", "task"} <= first and "t99" not in first and len(parsed) < 40
    assert "t99" in with_text("t99")
    with pytest.raises(SetupError, match=r"no task named tsak .* Did you mean task\?"):
        write_report(tmp_path, ["tsak"])


def test_writing_a_report_imports_nothing_heavy(tmp_path):
    Recorded(tmp_path).add_step([played(1.0)])
    script = (
        "import pathlib, sys, seatrial.reporting.report as report, seatrial.reporting.trackers\n"
        "report.write_report(pathlib.Path(sys.argv[1])); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert not {"torch", "pandas", "transformers", "prefect", "harbor", "wandb"} & set(loaded)
