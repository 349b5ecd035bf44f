"""`seatrial check --all`, and the training run that follows it."""

import csv
import json

import pytest

from seatrial.flows.check import check
from seatrial.flows.run import train
from seatrial.runs.folder import RunFolder
from tests.support.manual import commands
from tests.support.repos import smith_row, write_repo
from tests.support.runs import ROOT, seatrial
from tests.support.simulated import simulating
from tests.support.startup.fork_server import forking
from tests.support.tasks import write_task

TXT = "/logs/verifier/reward.txt"
DOWNLOADS = f"python3 -c \"print('curl: (6) Could not resolve host: example.invalid')\"; echo 0 > {TXT}"
TASKS = {
    "fine": (
        "fine",
        {
            "dockerfile": "FROM debian\nENV A=b\nWORKDIR /app\nCOPY note .\nRUN cp note $A",
            "files": {"environment/note": ""},
            "test": f"[ -e b ] && ls | grep -c ^red > {TXT}; true",
            "solution": ">red",
            "instruction": "red",
        },
    ),
    "no-oracle": ("fine", {"solution": None}),
    "unsolvable": ("unsolvable", {"solution": "true"}),
    "silent": ("unsolvable", {"test": "true"}),
    "free": ("free reward", {"test": f"echo 1 > {TXT}"}),
    "flaky": ("flaky", {"test": f"echo 0.$(date +%N) > {TXT}"}),
    "no-build": ("cannot start", {"dockerfile": "FROM debian\nRUN false"}),
    "=no-script": ("cannot start", {"files": {"tests/test.sh": None}}),
    "downloads": ("needs network", {"test": DOWNLOADS}),
    "downloads-no-oracle": ("needs network", {"test": DOWNLOADS, "solution": None}),
}


@pytest.mark.slow
async def test_check_all_gives_each_task_its_verdict_and_training_leaves_out_the_bad(light_job, tmp_path, api, caplog):
    for name, (_, task) in TASKS.items():
        write_task(tmp_path / "tasks" / name, **{"instruction": "green", **task})
    settings = [f"run.dir={tmp_path}/run", f"data.train={tmp_path}/tasks", "data.eval=[]", "data.eval_fraction=0"]
    with simulating():
        await check(str(light_job), settings, all_tasks=True, json_file=str(tmp_path / "verdicts.json"))
    rows = {row["name"]: row for row in json.loads((tmp_path / "verdicts.json").read_text())["tasks"]}
    assert (rows["free"]["oracle_reward"], rows["free"]["nop_reward"]) == (1, 1)
    (table,) = tmp_path.glob("run/side/*/tasks.csv")
    verdicts = {row["task"]: row["verdict"] for row in csv.DictReader(table.read_text().splitlines(True))}
    assert verdicts == {name.replace("=", "'="): verdict for name, (verdict, _) in TASKS.items()}
    with simulating():
        await train(str(light_job), [*settings, "trainer.max_training_steps=1", "rollout.group_size=8"])
    assert "7 tasks are left out, as" in caplog.text and "1 of 10 tasks are left out, because" in caplog.text
    assert [task.name for task in RunFolder(tmp_path / "run").tasks().train] == ["fine", "no-oracle"]
    assert RunFolder(tmp_path / "run").step(1)["groups_with_signal"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("example", ["contests/config.yaml", "localization.yaml"])
def test_the_examples_pass_their_check(example, tmp_path, shared_server):
    from tests.support.models import byte_tokenizer, published_template, save_model

    model = save_model(tmp_path / "model", tokenizer=byte_tokenizer(published_template("qwen3_5_think")))
    overrides = [f"model.name={model}", f"run.dir={tmp_path}/run"]
    if example == "localization.yaml":  # Its rows are on the hub, and their repositories on GitHub.
        (tmp_path / "rows.json").write_text(json.dumps([smith_row(write_repo(tmp_path / "repos/acme/geo"))]))
        overrides += [f"data.train={tmp_path}/rows.json", "data.eval=[]", f"data.repos={tmp_path}/repos"]
    ((command, _, flag),) = commands(ROOT / "docs/audit.md")
    arguments = [command, ROOT / "examples" / example, flag, "--json", "--repeats", 1, *overrides]
    result = seatrial(*arguments, env=shared_server | forking("seatrial"))
    assert result.returncode == 0, result.stderr
    assert {task["verdict"] for task in json.loads(result.stdout)["tasks"]} == {"fine"}, result.stderr
