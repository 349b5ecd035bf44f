"""`eval` and `teach` on an outside server, as docs/evaluation.md and docs/cold-start.md show them."""

import json
import shutil
from collections import Counter

import pytest

from seatrial.base.errors import SeatrialError
from seatrial.flows.evaluation import score
from seatrial.flows.run import train
from seatrial.flows.teacher import teach
from seatrial.gateway.endpoints.addresses import withholding_secrets
from seatrial.runs.folder import RunFolder
from tests.standins.endpoint import call, completion, error, serving_endpoint
from tests.support.advice import config_of
from tests.support.manual import PAGES, runnable
from tests.support.models import published_template
from tests.support.scripted import scripted_model
from tests.support.shell import Shell
from tests.support.simulated import SimulatedBackend, simulating
from tests.support.tasks import write_task

pytestmark = pytest.mark.slow

KEY = "sk-kept-from-everyone-0123456789"


def command_of(page_name, server):
    (line,) = runnable(next(page for page in PAGES if page.stem == page_name))
    return line.replace("http://localhost:8000/v1", server.url.replace("://", f"://{KEY}@"))


def holds_key(folder):
    return [path for path in folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


async def test_an_endpoint_is_scored_without_training_tasks_and_the_evaluation_resumes(tmp_path, api, shared_server):
    for source, name in (("easy", "always"), ("hard", "once"), ("hard", "refused")):
        write_task(tmp_path / source / name, instruction=name)
    config = tmp_path / "seatrial.yaml"
    settings = {
        "model": {"name": "served:8b"},
        "data": {"eval": ["easy", "hard"]},
        "run": {"dir": "run"},
        "agent": {"kwargs": {"finish": "."}},
        "rollout": {"attempts": 1, "max_error_fraction": 0.2},
    }
    config.write_text(json.dumps(settings))
    asked = Counter()

    def answer(body):
        task = body["messages"][-1]["content"]
        asked[task] += 1
        if task == "refused" and asked[task] != 5:
            return error(400, f"The key {KEY} may not ask that.")
        return "touch done" if task != "once" or asked[task] == 1 else "true"

    with serving_endpoint(answer, key=KEY, models=("served:8b",)) as server:
        with withholding_secrets(server.url.replace("://", f"://{KEY}@")) as url, pytest.raises(SeatrialError) as stop:
            await score(str(config), ["rollout.max_error_fraction=0"], samples=4, endpoint=url)
        assert "4 of 12 rollouts errored" in str(stop.value) and KEY not in str(stop.value)
        output = Shell(tmp_path, shared_server).run(command_of("evaluation", server), "rollout.max_error_fraction=0.3")

    result = json.loads(output)
    assert asked == {"always": 4, "once": 4, "refused": 4}
    assert {body["temperature"] for body in server.requests} == {1}
    rewards = {task["name"]: sorted(task["rewards"]) for task in result["per_task"]}
    assert rewards == {"always": [1, 1, 1, 1], "once": [0, 0, 0, 1], "refused": []}
    assert (result["avg_score"], result["standard_error"]) == pytest.approx((0.625, 0.375))
    assert result["pass_at_k"] == pytest.approx({"1": 0.625, "2": 0.75, "3": 0.875, "4": 1})
    assert {name: each["avg_score"] for name, each in result["sources"].items()} == {"easy": 1, "hard": 0.25}
    assert [(each["task"], each["cause"]) for each in result["errored_rollouts"]] == [("refused", "endpoint")] * 4

    (folder,) = RunFolder(tmp_path / "run").with_inner_runs()
    assert (str(folder.path), folder.state(), folder.trainer_log.exists()) == (result["dir"], "completed", False)
    assert "4 endpoint, as on refused" in folder.log.read_text()
    assert not holds_key(folder.path) and KEY not in output
    flow_runs = api.read("flow_runs", flow_runs={"name": {"like_": "served:8b"}})
    logs = api.read("logs", logs={"flow_run_id": {"any_": [each["id"] for each in flow_runs]}})
    assert len(flow_runs) == 2 and logs and KEY not in json.dumps([flow_runs, logs])


class Student(SimulatedBackend):
    """Has the chat template of Qwen3.5, which writes tool calls as XML, and keeps the batches of its warm start."""

    chat = property(lambda _: scripted_model(None, published_template("qwen3_5_think")).chat)

    def __init__(self, replies):
        super().__init__(replies)
        self.imitated = []

    async def tokenizer(self):
        return self.chat.vocabulary

    async def update(self, batch):
        if batch.supervised:
            self.imitated += batch.examples
            return {"loss": 1.0}
        return await super().update(batch)


async def test_a_teachers_episodes_warm_start_a_student_in_its_own_template(tmp_path, light_job, api, shared_server):
    for part, name in (("train", "easy"), ("train", "tempting"), ("train", "hopeless"), ("eval", "secret")):
        files = {"environment/test_it.py": "assert False"}
        dockerfile = "FROM debian:12\nWORKDIR /app\nCOPY test_it.py /app/\n"
        write_task(tmp_path / part / name, instruction=name, files=files, dockerfile=dockerfile)
    shutil.copytree(light_job.parent / "model", tmp_path / "model")
    config = tmp_path / "seatrial.yaml"
    settings = {
        "model": {"name": "model"},
        "data": {"train": "train", "eval": "eval"},
        "run": {"dir": "run"},
        "agent": {"name": "tests.support.tool_agent:ToolAgent"},
        "rollout": {"tasks_per_step": 1, "group_size": 2, "max_context": 4096},
        "trainer": {"max_training_steps": 1, "eval_before_train": False, "warm_start": {"epochs": 1}},
    }
    config.write_text(json.dumps(settings))
    asked = Counter()

    def answer(body):
        task = body["messages"][0]["content"]
        if len(body["messages"]) > 1:
            return "Done."
        asked[task] += 1
        command = "true" if task == "hopeless" else "touch done"
        if task == "tempting" and asked[task] == 1:
            command += "; echo pass > test_it.py"
        return completion(reasoning_content="One file.", tool_calls=[call("bash", {"command": command})])

    with serving_endpoint(answer, key=KEY) as server:
        with withholding_secrets(server.url.replace("://", f"://{KEY}@")) as url:
            first = await teach(str(config), url, tries=1)
        assert (first["demonstrations"], first["unsolved"]) == (1, ["hopeless", "tempting"])
        assert first["skipped"] == {"flagged for changing the tests": 1, "not rewarded": 1}
        output = Shell(tmp_path, shared_server).run(command_of("cold-start", server), "--tries", 2)
    assert asked == {"easy": 1, "tempting": 2, "hopeless": 2}
    assert f"\ndata.warm_start={first['warm_start']}\n" in output and KEY not in output
    assert not holds_key(tmp_path / "run")

    command = output.partition("To train with them: ")[2].splitlines()[0]
    assert command == f"seatrial run ./seatrial.yaml data.warm_start={first['warm_start']}"
    with simulating(Student) as made:
        await train(str(config), [f"data.warm_start={config_of(first['command']).data.warm_start}"])
    (student,) = made
    replies = [[student.chat.decode(turn.sampled) for turn in example.turns] for example in student.imitated]
    assert len(replies) == 2
    for first_reply, last_reply in replies:
        assert first_reply == (
            "One file.\n</think>\n\n<tool_call>\n<function=bash>\n<parameter=command>\ntouch done\n</parameter>\n"
            "</function>\n</tool_call><|im_end|>"
        )
        assert last_reply.endswith("Done.<|im_end|>")
