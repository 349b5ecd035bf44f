"""Follows the tutorials in a shell, command by command, with a tiny random model.

Further arguments make the work small. test_manual_commands.py follows the Arctic tutorial, with its stand-ins.
"""

import json
import os
import re
import shlex

import pytest

from seatrial import open_run
from seatrial.config.files import parse_yaml
from seatrial.config.keys import assign
from seatrial.runs.reading import flatten
from tests.support.manual import blocks, runnable
from tests.support.models import byte_tokenizer, published_template, save_model
from tests.support.package_index import serving_packages
from tests.support.reports import embedded_json
from tests.support.runs import ROOT
from tests.support.shell import Shell
from tests.support.tasks import write_task
from tests.task_making.repos import write_shop

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", tokenizer=byte_tokenizer(published_template("qwen2_5")))


def edit_config(file, settings):
    config = parse_yaml(file.read_text())
    for key, value in settings.items():
        assign(config, key, value)
    file.write_text(json.dumps(config))


def test_from_a_repository_to_a_trained_model(tmp_path, model, prefect_url):
    page = ROOT / "docs/tutorial-repository.md"
    (write_shop(tmp_path / "my-package") / "pyproject.toml").unlink()  # Its environment then builds in seconds.
    (shown,) = blocks(page, "yaml")
    small = {
        "model.name": model,
        "agent.name": "shell",  # As `init` has it. The page's agent takes ten seconds to import, for each command.
        "rollout.tasks_per_step": 1,
        "rollout.group_size": 2,
        "rollout.concurrency": 2,
        "rollout.max_turns": 1,
        "rollout.max_tokens": 4,
        "rollout.max_context": 4096,
        "trainer.max_training_steps": 1,
    }
    further_arguments = {
        "make-tasks": ["--count=2"],
        "check --all": ["--repeats=1", "data.train={path: tasks, rows: ':1'}", "--json"],
        "preview": ["--tasks=1", "--samples=1"],
    }
    said = {}
    with serving_packages():  # It sets variables of this process.
        shell = Shell(tmp_path, os.environ | {"PREFECT_API_URL": prefect_url})
        for line in runnable(page):
            command = shlex.split(line)[1] + " --all" * line.endswith("--all")
            said[command] = shell.run(line, *further_arguments.get(command, []))
            if command == "init":
                edit_config(tmp_path / "seatrial.yaml", dict(flatten(parse_yaml(shown))) | small)

    audit = json.loads(said["check --all"])
    assert [task["verdict"] for task in audit["tasks"]] == ["fine"] and audit["estimate"] is None
    assert said["preview"].endswith("Preview done!\n") and said["run"].endswith("Training done!\n")
    episodes = open_run(tmp_path / "runs/first").episodes
    rollouts, sampled = re.search(r"(\d+) rollouts in all:\s+Tokens: about (\d+) sampled", said["check"]).groups()
    assert (int(rollouts), int(sampled)) == (len(episodes), episodes["tokens_sampled"].sum()) == (4, 16)
    assert "too few to show" in said["check"] and "One task cannot tell" in said["compare"]
    assert (tmp_path / said["report"].splitlines()[-1]).exists()
    assert (tmp_path / "trained/model.safetensors").exists()


def test_an_agent_a_reward_and_a_loss_of_ones_own(tmp_path, model, shared_server):
    page = ROOT / "docs/tutorial-own-parts.md"
    files = re.findall(r"(?s)Save (?:it|this) as\s+`([\w.]+)`.*?```\w+\n(.*?)```", page.read_text())
    assert len(files) == 4
    for name, text in files:
        (tmp_path / name).write_text(text)
    write_task(tmp_path / "tasks/one")
    small = {"rollout.tasks_per_step": 1, "rollout.max_tokens": 100, "trainer.max_training_steps": 1}
    edit_config(tmp_path / "own.yaml", small | {"model.name": model})
    shell = Shell(tmp_path, shared_server)
    said = [shell.run(line) for line in runnable(page)]
    assert "Agent: bash-loop" in said[0]

    run = open_run(tmp_path / "runs/own")
    episodes = run.episodes
    lengths = episodes["tokens_sampled"]
    assert lengths.nunique() > 1, "the reward and the advantage need lengths that differ"
    assert list(episodes["reward"]) == pytest.approx(list(episodes["rewards.unshaped"] - 0.0001 * lengths))
    score = episodes["reward"] - 0.001 * lengths
    assert list(episodes["advantage"]) == pytest.approx(list(score - (score.sum() - score) / 7))
    # With one update, GRPO's loss is minus the tokens' mean advantage. CISPO's is that times about ln(vocabulary).
    grpo_loss = -(episodes["advantage"] * lengths).sum() / lengths.sum()
    assert run.steps["loss"][0] / grpo_loss < -3

    shown = {name: episode["advantage"] for name, episode in embedded_json(run.path / "report.html", "texts").items()}
    assert shown == episodes.set_index("id")["advantage"].to_dict()
