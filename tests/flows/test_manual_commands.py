"""Runs each page's commands in a shell, in their order. Further arguments make the work small."""

# ruff: noqa: F811  The fixtures are imported.

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from seatrial.reporting.status import run_status
from seatrial.trainer.backends.local.connection import worker_environment
from tests.standins.cortex import CortexStandIn
from tests.support.manual import PAGES, SKILL, benchmark_line, runnable
from tests.support.models import byte_tokenizer, published_template, save_model
from tests.support.ports import free_port
from tests.support.repos import smith_row, write_repo
from tests.support.runs import ROOT
from tests.support.shell import Shell
from tests.support.simulated import SIMULATED
from tests.support.snowflake import account  # noqa: F401
from tests.support.startup.fork_server import forking
from tests.support.tasks import write_task
from tests.support.vllm import write_standin

pytestmark = pytest.mark.slow

ONE_STEP = ["trainer.max_training_steps=1", "rollout.tasks_per_step=1", "rollout.group_size=2"]
TINY = [*ONE_STEP, "trainer.eval_max_tasks=0", "rollout.max_turns=1", "rollout.max_tokens=4"]
TINY_DEMO = [*ONE_STEP, "trainer.eval_max_tasks=2", "rollout.min_signal_groups=0"]
RUN_HERE = ("README", "benchmarks", "cortex", "gpus", "schedules", "tasks", "trainer", "tutorial-arctic", "vllm")
RUN_ELSEWHERE = {
    "audit": "flows/test_broken_tasks.py",
    "clusters": "deployments/test_kubernetes.py",
    "cold-start": "flows/test_evaluation_and_teacher.py",
    "evaluation": "flows/test_evaluation_and_teacher.py",
    "fix-tasks": "fix_tasks/test_tasks.py",
    "make-tasks": "task_making/test_making.py",
    "replay": "checks/test_replay_command.py",
    "results": "flows/test_training.py",
    "tutorial-own-parts": "flows/test_tutorials.py",
    "tutorial-repository": "flows/test_tutorials.py",
    "workers": "flows/test_workers.py",
    SKILL.stem: "flows/test_walkthroughs.py",
}


def lines_of(name):
    assert name in RUN_HERE
    return runnable(next(page for page in PAGES if page.stem == name))


def test_no_other_page_has_commands():
    assert {page.stem for page in PAGES if runnable(page)} == {*RUN_HERE, *RUN_ELSEWHERE}


def write_rows(folder):
    gold = [{"file": "geo/shapes.py", "changes": {"edited_modules": ["geo/shapes.py:Box"]}}]
    gold[0]["changes"]["edited_entities"] = ["geo/shapes.py:Box.height"]
    row = smith_row(write_repo(folder / "DIR/acme/geo"), file_changes=gold)
    pd.DataFrame([row]).to_parquet(folder / "rows.parquet")


def test_the_readme_with_tasks_of_ones_own(tmp_path, light_job, shared_server):
    """Up to the check. The first tutorial has the same commands after it, and the schedules' page has `serve`."""
    for name in (".venv", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    *preparing, check, preview, run, serve = [line for line in lines_of("README") if not line.startswith("make ")]
    shell = Shell(tmp_path, shared_server, SIMULATED)
    for line in preparing:
        shell.run(line)
    assert shell.run(check, f"model.name={light_job.parent / 'model'}").endswith("Check done!\n")
    assert {preview, run} <= set(runnable(ROOT / "docs/tutorial-repository.md"))
    assert set(serve.split()) <= set(lines_of("schedules")[0].split())


def test_the_readmes_demo(tmp_path, shared_server):
    (line,) = [line for line in lines_of("README") if line.startswith("make ")]
    output = Shell(tmp_path, shared_server).run(line, "-sC", ROOT, f"ARGS=run.dir={tmp_path}/run {' '.join(TINY_DEMO)}")
    assert "Reward on 2 held-out tasks" in output and output.endswith("Training done!\n")


def test_tasks(tmp_path):
    write_rows(tmp_path)
    for line in lines_of("tasks"):
        Shell(tmp_path, os.environ).run(line)
    assert json.loads((tmp_path / "out/bug/tests/gold.json").read_text())["modules"] == ["geo/shapes.py:Box"]


def test_schedules(tmp_path, light_job, shared_server, api):
    shutil.copytree(light_job.parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(light_job, tmp_path / "seatrial.yaml")
    (tmp_path / "runner_storage").touch()  # As another user of Prefect leaves it: there, and of no use to us.
    serve, *others, worker = lines_of("schedules")
    with Shell(tmp_path, shared_server | {"TMPDIR": str(tmp_path)}).serving(serve, until="UI: "):
        assert list(tmp_path.glob("seatrial-serve-*"))
    # Ctrl-C came at once, and must pause the schedules all the same.
    shell = Shell(tmp_path, shared_server)
    assert api.call("GET", "deployments/name/seatrial-run/seatrial")["paused"]
    for line in others:
        shell.run(line)
    with shell.serving(worker, until="started!"):
        deployment = api.call("GET", "deployments/name/seatrial-run/seatrial")
    assert (deployment["work_pool_name"], deployment["schedules"][0]["schedule"]["cron"]) == ("gpus", "0 2 * * *")


def test_gpus(tmp_path, job, shared_server):
    shutil.copytree(job.parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(job, tmp_path / "config.yaml")
    shell = Shell(tmp_path, shared_server | forking("pytest", "seatrial.trainer.selftest.worker"))
    ranks, key, selftest, checks = lines_of("gpus")
    assert "4 ranks on the CPU" in shell.run(ranks, *TINY)
    shell.run(key)
    shell.run(f"cd {ROOT}")
    assert "times as fast as merged rows" in shell.run(selftest, "--only", "speed")
    assert "deselected" not in shell.run(checks, "-q"), "it collects only the tests that need no other package"


def test_trainer(tmp_path, job, shared_server):
    shutil.copytree(job.parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(job, tmp_path / "config.yaml")
    (line,) = lines_of("trainer")
    assert Shell(tmp_path, shared_server).run(line, *TINY).endswith("Training done!\n")


def test_vllm(tmp_path, job, shared_server):
    shutil.copytree(job.parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(job, tmp_path / "job.yaml")
    port = free_port()
    here = {
        "vllm serve Qwen/Qwen3.5-4B": f"{write_standin(tmp_path / 'bin')} serve model",
        "10.0.0.7": "127.0.0.1",
        ":8000": f":{port}",
        "/shared": "shared",
    }
    server, client = lines = lines_of("vllm")
    for theirs, ours in here.items():
        server, client = lines = [line.replace(theirs, ours) for line in lines]
    shell = Shell(tmp_path, shared_server)
    with shell.serving(server, "--port", port, until="Uvicorn running"):
        assert f"Sampler: vLLM at http://127.0.0.1:{port}" in shell.run(client, *TINY)


@pytest.fixture
def cortex(tmp_path, account):
    """The stand-in for Cortex, with a random model. Also two tasks, and the login that the pages give the sandboxes."""
    model = save_model(tmp_path / "model", tokenizer=byte_tokenizer(published_template("qwen2_5")))
    for part in ("train", "eval"):
        write_task(tmp_path / "tasks" / part / "one", instruction=part)
    toml = Path(account.env["SNOWFLAKE_HOME"], "connections.toml")
    toml.write_text(toml.read_text().replace("[token]", "[training]"))
    account.roles += ("MY_ROLE",)
    with CortexStandIn(model) as cortex:
        yield cortex
        assert cortex.jobs and not cortex.live_jobs and account.sandboxes and not account.live


def follow_on_snowflake(page, home, env, *settings):
    """Runs OpenHands, in the stand-in's sandboxes. Returns each command's output, by its second word."""
    settings = [f"model.name={home / 'model'}", "trainer.cortex.any_model=true", *TINY, *settings]
    shell = Shell(home, env | {"XDG_CONFIG_HOME": str(home / ".config")} | forking("seatrial", "cortex-training"))
    said = {}
    for line in lines_of(page):
        command = line.split()[1]
        said[command] = shell.run(line, *settings * (command in ("check", "run")))
    assert "Agent: openhands" in said["run"]
    return said


def test_cortex(tmp_path, cortex, account, shared_server):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    login = {name.removeprefix("ARCTIC_CORTEX_").lower(): value for name, value in cortex.env.items()}
    (tmp_path / "cortex-training-config.json").write_text(json.dumps(login))
    settings = ["run.dir=run", "data.train=tasks/train", "data.eval=tasks/eval"]
    said = follow_on_snowflake("cortex", tmp_path, shared_server | account.env, *settings)
    assert "Live: the trainer was released" in said["check"]
    assert [step["graded"] for step in run_status(tmp_path / "run")["steps"]] == [2]


def test_the_tutorial_from_the_arctic_recipe(tmp_path, cortex, account, shared_server):
    env = shared_server | account.env | cortex.env
    said = follow_on_snowflake("tutorial-arctic", tmp_path, env, "trainer.eval_max_tasks=1")
    assert len(cortex.jobs) == 1 and "GPUs" in said["check"], "the check starts no job"
    status = run_status(tmp_path / "checkpoints/first")
    assert [step["graded"] for step in status["steps"]] == [2] and [each["step"] for each in status["evals"]] == [0, 1]
    assert "completed" in said["status"] and "report.html" in said["report"]
    assert "One task cannot tell" in said["compare"] and "No dead run holds anything" in said["cleanup"]


SMALLER = {
    "audit": ["--only", "report-exists"],
    "comparison": ["--trials", 1],
    "export": ["--rows", 10],
    "gold": [],
    "speed": ["--model", "model", "--layers", 1, "--shorten", 50, "--only", "appended_of_limit", "sample_vs_best"],
    "staleness": ["--seeds", 2, "--steps", 2, "--staleness", 1],
    "workers": ["--tiny", "--only", "rollouts_10x"],
}
SMALLER_INSIDE = {
    "long_context": ({"TOKENS": 2048, "WORDS": 2000}, []),
    "loop_speed": (
        {"SEEDS": ("",), "OVERLAP_TASKS_PER_STEP": 1, "MEDIAN_ROLLOUT_SECONDS": 0.1, "UPDATE_SECONDS": 0.1},
        ["--only", "overlap", "--steps", 1],
    ),
    "report": ({"OPENINGS": 1, "GROUPS_PER_STEP": 2, "EPISODES_PER_HELD_OUT_TASK": 1000}, ["--episodes", 100]),
}
"""For the benchmarks whose size no argument sets: new values for their constants, and their arguments."""
TESTED_BESIDE_THEIR_CODE = (
    "agents",
    "chaos",
    "make_tasks",
    "memory",
    "recovery",
    "snowflake_soak",
    "swe_smith",
    "templates",
)


def run_benchmark(name, home, env, *arguments):
    (home / "benchmarks").symlink_to(ROOT / "benchmarks")
    return json.loads(Shell(home, env).run(benchmark_line(name), *arguments))


def test_each_benchmark_has_a_test():
    names = {Path(line.split()[1]).stem for line in lines_of("benchmarks")}
    assert names <= {*SMALLER, *SMALLER_INSIDE, "demo", "learning", *TESTED_BESIDE_THEIR_CODE}


@pytest.mark.parametrize("name", SMALLER)
def test_benchmarks(name, tmp_path, shared_server):
    write_rows(tmp_path)
    (tmp_path / "ROWS").symlink_to("rows.parquet")
    save_model(tmp_path / "model", tokenizer=byte_tokenizer())
    env = shared_server | forking("speed.py", "staleness.py")
    env["GLIBC_TUNABLES"] = worker_environment()["GLIBC_TUNABLES"]  # Or speed.py would start again, to set them.
    assert run_benchmark(name, tmp_path, env, *SMALLER[name])["ratios"]


@pytest.mark.parametrize("name", SMALLER_INSIDE)
def test_benchmarks_with_smaller_constants(name, tmp_path, shared_server):
    constants, arguments = SMALLER_INSIDE[name]
    code = f"import {name} as script; vars(script).update({constants}); script.main()"
    shell = Shell(tmp_path, shared_server | forking("-c"))
    shell.run(f"cd {ROOT}/benchmarks")
    assert json.loads(shell.run("python -c", code, *arguments))["ratios"]


def test_the_demos_benchmark(tmp_path, shared_server):
    """A tiny random model will do, because the README's demo has run the real one."""
    model = save_model(tmp_path / "model", tokenizer=byte_tokenizer(published_template("qwen2_5")))
    settings = [f"model.name={model}", "rollout.max_context=1024", *TINY_DEMO]
    assert run_benchmark("demo", tmp_path, shared_server, *settings, "--seeds", 4)["ratios"]


def test_the_learning_benchmark_interpolates_the_curves_that_it_has_kept(tmp_path, shared_server):
    scores = {"plain": [0, 1.0, 1.25, 1.75], "ours": [0, 1.0, 2.0]}
    for arm, curve in scores.items():
        points = [{"step": n, "tokens": 600 * n, "seconds": 10, "score": score} for n, score in enumerate(curve)]
        (tmp_path / f"demo-{arm}-4.json").write_text(json.dumps(points))
    result = run_benchmark("learning", tmp_path, shared_server, "--out", tmp_path, "--sets", "demo", "--seeds", 4)
    assert result["ratios"] == pytest.approx({"tokens_to_score": 1500 / 900, "time_to_score": 1})
