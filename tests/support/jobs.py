"""Tasks that each name a colour, and pay for the command that makes a file of that name."""

import json

from tests.support.tasks import write_task

COLOURS = ["red", "green", "blue"]


def write_config(folder, group_size):
    """Write the tasks, and a config for the model in `folder / "model"`. Returns the config's path."""
    for part, count in (("train", 6), ("eval", 3)):
        for number in range(count):
            colour = COLOURS[number % 3]
            test = f"if [ -e /app/{colour} ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
            toml = f'[metadata]\nfamily = "{part}{number}"'
            write_task(
                folder / part / f"{colour}{number}", instruction=colour, test=test, solution=f">{colour}", toml=toml
            )
    config = {
        "model": {"name": str(folder / "model")},
        "data": {"train": "train", "eval": "eval"},
        "agent": {"kwargs": {"system_prompt": "", "finish": ".", "allow": ">"}},
        "rollout": {
            "tasks_per_step": 3,
            "group_size": group_size,
            "curriculum": False,  # Tests count the episodes, and expect each task in its turn.
            "max_tokens": 1,
            "max_context": 16,
        },
        "trainer": {"device": "cpu", "learning_rate": 0.01, "max_training_steps": 6, "eval_interval": 0},
    }
    (folder / "job.json").write_text(json.dumps(config))
    return folder / "job.json"
