"""The whole flow, on a tiny model: real Prefect, Harbor, sandboxes, gateway and trainer."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections import Counter

import httpx
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from seatrial.flows.evaluation import score
from seatrial.flows.run import train
from seatrial.reporting.status import run_status
from seatrial.runs.folder import RunFolder
from seatrial.trainer.algorithms.advantages import BUILT_IN_ADVANTAGES, grpo
from tests.support.manual import runnable
from tests.support.processes import descendants, eventually, gone, trainer_of
from tests.support.runs import COLOURS, ROOT, SEATRIAL, seatrial, status
from tests.support.shell import Shell
from tests.support.startup.fork_server import FORKED_COMMAND
from tests.support.training import plain_model, sampler_gap, weights_of

pytestmark = pytest.mark.slow

SETTINGS = ["trainer.eval_interval=4", "trainer.checkpoint_interval=2"]


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory, shared_server):
    folder = tmp_path_factory.mktemp("finished") / "run"
    result = seatrial("run", job, f"run.dir={folder}", *SETTINGS, env=shared_server)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return folder, result.stdout


def test_reward_rises(finished):
    found = status(finished[0])
    rewards = [step["mean_reward"] for step in found["steps"]]
    assert rewards[-1] > rewards[0] + 0.4
    assert found["evals"][-1]["avg_score"] > found["evals"][0]["avg_score"] + 0.5


async def test_with_advantages_negated_reward_falls_instead(finished, job, tmp_path, api, monkeypatch):
    monkeypatch.setitem(BUILT_IN_ADVANTAGES, "grpo", lambda group: [-each for each in grpo(group)])
    await train(str(job), [f"run.dir={tmp_path}", "trainer.max_training_steps=3", "trainer.eval_max_tasks=0"])
    negated, right = ([step["mean_reward"] for step in RunFolder(each).steps()] for each in (tmp_path, finished[0]))
    assert negated[2] < negated[0] == right[0] < right[2]


def test_status_and_the_log_keep_the_contract(finished):
    folder, output = finished
    found = status(folder)
    assert (found["state"], found["leases"], found["checkpoints"]) == ("completed", [], [4, 6])
    assert [(step["step"], step["graded"], step["errored"]) for step in found["steps"]] == [
        (n, 24, 0) for n in range(1, 7)
    ]
    assert [(each["step"], each["tasks"]) for each in found["evals"]] == [(0, 3), (4, 3), (6, 3)]
    assert len(set(found["episodes"]["ids"])) == 6 * 24 + 3 * 3
    assert all(step["logprob_gap"] < 1e-4 and step["entropy"] > 0 and step["seconds"] > 0 for step in found["steps"])
    for text in (output, (folder / "run.log").read_text()):
        assert text.endswith("Training done!\n") and text.count("eval/all/avg_score") == 3 and "\x1b" not in text
    assert "before training" in output and str(folder / "model") in output
    assert "completed; 6 steps" in seatrial("status", folder).stdout


def test_the_manuals_way_to_a_saved_model_gives_the_samplers_logprobs(finished, tmp_path):
    run = RunFolder(shutil.copytree(finished[0], tmp_path / "runs/first"))
    listing, comparing, saving = runnable(ROOT / "docs/results.md")
    shell = Shell(tmp_path, os.environ)
    assert "./runs/first" in shell.run(listing) and "on 3 tasks" in shell.run(comparing)
    assert "Saving step 4" in shell.run(saving.replace("best", "4"))
    assert sampler_gap(tmp_path / "tuned", run, step=4) < 1e-4 < sampler_gap(run.model, run, step=4)
    assert "**4 (saved)**" in (tmp_path / "tuned/README.md").read_text()
    assert "**6 (saved)**" in (run.model / "README.md").read_text()


def test_the_folder_records_each_draw_episode_and_batch(finished):
    folder = RunFolder(finished[0])
    draws = [json.loads(path.read_text())["task"] for path in sorted((folder.path / "draws").iterdir())]
    assert Counter(draws) == {task.name: 3 for task in folder.tasks().train}
    for step in range(1, 7):
        record = folder.batch(step)
        groups = [[folder.episode(name) for name in group] for group in record.groups]
        assert [group[0].task for group in groups] == draws[record.cursor - 3 : record.cursor]
        assert {turn.version for group in groups for episode in group for turn in episode.turns} == {step - 1}


def test_the_final_model_loads_and_has_learned(finished):
    model, tokenizer = (kind.from_pretrained(finished[0] / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for colour in COLOURS:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": colour}], return_tensors="pt")
        assert tokenizer.decode(model(prompt["input_ids"]).logits[0, -1].argmax()) == f">{colour};"


def test_prefect_has_each_stage_and_nothing_large(finished, prefect_url):
    def read(kind, **filters):
        return httpx.post(f"{prefect_url}/{kind}/filter", json=filters, trust_env=False).json()

    (run,) = read("flow_runs", flow_runs={"id": {"any_": [RunFolder(finished[0]).header()["flow_run"]]}})
    steps = read("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [run["id"]]}})
    ours = {"id": {"any_": [each["id"] for each in (run, *steps)]}}
    assert sorted(step["name"] for step in steps) == [f"step-{n}" for n in range(1, 7)]
    assert {each["state_type"] for each in (run, *steps)} == {"COMPLETED"}
    wanted = {
        "preflight",
        "export",
        "first-task check",
        "provision",
        "roll out",
        "update",
        "evaluate step-4",
        "publish",
        "cleanup",
    }

    def stages():
        return {re.sub(r"-\w{3}$", "", each["name"]) for each in read("task_runs", flow_runs=ours)}

    assert eventually(lambda: wanted <= stages())
    assert run["name"] == "train run" and all("run:run" in each["tags"] for each in (run, *steps))
    logs = read("logs", logs={"flow_run_id": ours["id"]})
    assert any("eval/all/avg_score" in each["message"] for each in logs)
    assert not [each for each in logs if each["level"] > 20], "no hashing or serialisation warnings"
    stored = [run, *steps, *read("task_runs", flow_runs=ours), *logs]
    stored += [each for each in read("artifacts", flow_runs=ours) if each["key"] != "seatrial-reward"]
    assert max(len(json.dumps(each)) for each in stored) < 5000 and "sk-seatrial" not in json.dumps(stored)


async def test_a_checkpoint_with_one_flipped_bit_gives_way_to_the_one_before(finished, job, tmp_path, api, caplog):
    shutil.copytree(finished[0], folder := tmp_path / "run")
    for path in (folder / "checkpoints/step-000006").glob("*.distcp"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    await train(str(job), [f"run.dir={folder}", "trainer.max_training_steps=7"])
    assert "Restored the checkpoint of step 4" in caplog.text and len(run_status(folder)["steps"]) == 7


async def test_eval_scores_the_model_or_a_checkpoint_and_leaves_the_run_alone(finished, job, shared_server, api):
    before = run_status(finished[0])
    untrained = await score(str(job), [f"run.dir={finished[0]}"])
    assert untrained["avg_score"] == before["evals"][0]["avg_score"]
    result = seatrial("eval", job, f"run.dir={finished[0]}", "--checkpoint", "latest", env=shared_server)
    assert f"eval/all/avg_score {before['evals'][-1]['avg_score']:.3f}" in result.stdout and result.returncode == 0
    assert run_status(finished[0]) == before


def test_a_run_that_is_stopped_killed_and_robbed_of_its_trainer_ends_as_an_unbroken_one(
    finished, job, tmp_path, shared_server
):
    command = [*SEATRIAL, "run", str(job), f"run.dir={tmp_path}", *SETTINGS]
    folder, written = RunFolder(tmp_path), {}

    def rolling_out(step):
        assert eventually(
            lambda: folder.steps_done() >= step - 1 and folder.leases.still_open() and folder.episode_ids(), 120
        )

    # The first life has its own embedded server, which must not outlive it either. The second is no fork.
    for step, number, state, env in (
        (2, signal.SIGKILL, "interrupted", os.environ | FORKED_COMMAND),
        (4, signal.SIGTERM, "stopped", shared_server),
    ):
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=env) as driver:
            rolling_out(step)
            children = descendants(driver)
            driver.send_signal(number)
            assert "Traceback" not in driver.communicate(timeout=60)[1]
        assert gone(children) and status(tmp_path)["state"] == state
        assert state == "interrupted" or not folder.leases.still_open()
        written |= {path: path.stat().st_mtime_ns for path in (tmp_path / "episodes").glob("*.json")}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=shared_server | FORKED_COMMAND) as driver:
        rolling_out(6)
        trainer_of(driver).kill()
        output = driver.communicate(timeout=180)[0]
    assert driver.returncode == 0 and "Replaying the update of step 5" in output
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert folder.episode_ids() == RunFolder(finished[0]).episode_ids() and not folder.leases.still_open()
    ours, right = (weights_of(plain_model(each / "model")) for each in (tmp_path, finished[0]))
    assert torch.allclose(ours, right, atol=1e-5)
