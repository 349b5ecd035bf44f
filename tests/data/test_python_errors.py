import json
from pathlib import Path

import pytest

from seatrial.cli.commands.training import DEMO_CONFIG
from seatrial.config import load_config
from seatrial.data.python_errors import raise_sites
from seatrial.data.split import export_split
from tests.support.scripted import roll_out, scripted_model

SOURCE = """
def parse(text):
    raise ValueError(f"port out of range: {text}")
def twice():
    raise KeyError("this is said in two places")
def short():
    raise KeyError("too short")
class Thing:
    def method(self):
        raise KeyError("this is in a method")
"""


def test_only_unique_messages_of_top_level_functions_become_tasks():
    (site,) = raise_sites({"a.py": SOURCE, "b.py": "# this is said in two places"})
    assert (site.file, site.function) == ("a.py", "parse")
    assert site.report.startswith("ValueError: port out of range: ") and "{" not in site.report


@pytest.fixture(scope="module")
def demo():
    config = load_config(DEMO_CONFIG)
    return config, export_split(config.data, eval_max_tasks=None)


def test_the_demos_held_out_tasks_are_from_other_packages(demo):
    _, tasks = demo
    assert len(tasks.train) >= 200 and len(tasks.eval) >= 96
    assert not {task.family for task in tasks.train} & {task.family for task in tasks.eval}


@pytest.mark.parametrize(
    ("answer", "reward"), [("{} {}", 3), ("./{} {}", 3), ("{} wrong", 1), ("x.py {1}", 0), ("'", 0)]
)
async def test_a_demo_task_is_searched_and_graded_for_real(demo, tmp_path, answer, reward):
    config, tasks = demo
    task = Path(tasks.eval[0].path)
    file, function = json.loads((task / "tests/gold.json").read_text())["entities"][0].split(":")
    replies = iter([f'git grep -F "def {function}(" {file}', f"submit {answer.format(file, function)}"])
    model = scripted_model(lambda *_: next(replies))
    (episode,) = await roll_out(tmp_path, task, model, agent=config.agent)
    assert f"{file}:def {function}("[:72] in model.chat.decode(episode.turns[1].prompt)
    assert episode.outcome.reward == reward
