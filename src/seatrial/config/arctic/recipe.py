"""The environment variables of Arctic Platform's Harbor recipe, and that recipe's defaults."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from seatrial.base.text import read_text
from seatrial.config.files import MAX_CONFIG_BYTES

RUN_NAME = "qwen35-4b-harbor-rl"

DEFAULTS: dict[str, Any] = {
    "model.name": "Qwen/Qwen3.5-4B",
    "model.chat_template_kwargs": {"enable_thinking": False},
    "run.seed": 42,
    "agent.name": "openhands",
    "agent.summarize": False,
    "rollout.tasks_per_step": 8,
    "rollout.group_size": 8,
    "rollout.concurrency": 64,
    "rollout.curriculum": False,
    "rollout.max_turns": 10,
    "rollout.max_tokens": 8192,
    "rollout.max_context": 32768,
    "rollout.temperature": 1.0,
    "sandbox.command_timeout_seconds": 180,
    "trainer.backend": "cortex",
    "trainer.cortex.training_gpus": 4,
    "trainer.cortex.sampling_gpus": 4,
    "trainer.cortex.startup_timeout_seconds": 3600,
    "trainer.learning_rate": 1e-6,
    "trainer.betas": [0.9, 0.999],
    "trainer.weight_decay": 0.01,
    "trainer.loss.algorithm": "gspo",
    "trainer.loss.clip_low": 0.0003,
    "trainer.loss.clip_high": 0.0004,
    "trainer.loss.scale_advantages": False,
    "trainer.loss.average": "sequence",
    "trainer.eval_before_train": False,
    "trainer.eval_interval": 0,
    "trainer.eval_temperature": 0.6,
    "trainer.checkpoint_interval": 10,
}
"""The settings that `--from-env` starts from when there is no config file."""
OPENHANDS_DEFAULTS: dict[str, Any] = {
    "agent.kwargs.tools": ["terminal", "finish"],
    "agent.kwargs.single_final_call": True,
    "agent.kwargs.system_prompt": (
        "You are a software engineer at a Linux terminal. You have few turns. Do the user's task, check the result, "
        "and then call the tool that finishes."
    ),
}
LOCALIZATION_DEFAULTS: dict[str, Any] = {"rollout.on_limit": "mask_max_turns"}
"""These apply only to localization tasks. On other tasks, the recipe trains on a rollout that ran out of turns."""


def holds_localization_tasks(source: Any) -> bool:
    """Whether `source`, the value of `data.train`, is a folder of localization tasks that the recipe exported."""
    if not isinstance(source, str) or not os.path.isdir(source):
        return False
    truth = next(Path(source).glob("**/tests/ground_truth.json"), None)
    return truth is not None and '"file_changes"' in read_text(truth, max_bytes=truth.stat().st_size)


type Requirement = Literal["openhands", "cortex", "host", "harbor_env"]
"""An agent, a backend or a sandbox that a variable is meant for. `harbor_env` is the sandbox that HARBOR_ENV names."""


@dataclass(frozen=True)
class Variable:
    """One of the recipe's environment variables, and the config key that it sets."""

    name: str
    key: str
    parse: Callable[[str], Any] = str
    """Converts the variable's text. Its `ValueError` must not quote the text, which may hold a secret."""
    generic: bool = False
    """Whether other programs use the name too. Such a variable counts only with `--from-env`."""
    needs: Requirement | None = None
    """What the run must use for the variable to apply."""


def _json_object(text: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ValueError("""it must be a JSON object, such as '{"base_image": "sandbox-base", "role": "MY_ROLE"}'""")
    return values


def _names(text: str) -> list[str]:
    """Split a list at commas and spaces, and drop repeated names."""
    return list(dict.fromkeys(re.findall(r"[^,\s]+", text)))


def _tools(text: str) -> list[str]:
    """Parse a list of OpenHands tools. As in the recipe, a finish tool is added if the list has none."""
    tools = _names(text.replace("harbor_finish", "finish"))
    if "finish" not in tools and "localization_finish" not in tools:
        tools.append("finish")
    return tools


def _trackers(text: str) -> list[str]:
    return [name for name in _names(text) if name != "console"]


def _skills(text: str) -> list[str]:
    """Split HARBOR_SKILL at its colons into paths. A folder of skill folders expands to their SKILL.md files."""
    skills = []
    for part in text.split(":"):
        if not part.strip():
            continue
        path = Path(os.path.expanduser(part.strip()))
        inner_skills = sorted(path.glob("*/SKILL.md"))
        if inner_skills and not os.path.exists(path / "SKILL.md"):
            skills += [str(skill) for skill in inner_skills]
        else:
            skills.append(str(path))
    return skills


VARIABLES = (
    Variable("TRAIN_HARBOR_TASKS", "data.train"),
    Variable("HARBOR_TASKS_DIR", "data.train"),
    Variable("EVAL_HARBOR_TASKS", "data.eval"),
    Variable("HARBOR_AGENT", "agent.name"),
    Variable("HARBOR_ENV", "sandbox.type"),
    Variable("CKPT_DIR", "run.dir"),
    Variable("RUN_NAME", "run.dir", "~/checkpoints/{}".format, generic=True),
    Variable("MODEL", "model.name", generic=True),
    Variable("BATCH_SIZE", "rollout.tasks_per_step", generic=True),
    Variable("N_ROLLOUTS", "rollout.group_size", generic=True),
    Variable("MAX_TURNS", "rollout.max_turns", generic=True),
    Variable("MAX_GENERATE_LENGTH", "rollout.max_tokens", generic=True),
    Variable("MAX_CONTEXT_LENGTH", "rollout.max_context", generic=True),
    Variable("LR", "trainer.learning_rate", generic=True),
    Variable("LOGGER", "run.trackers", _trackers, generic=True),
    Variable("HARBOR_ENV_KWARGS", "sandbox.kwargs", _json_object, needs="harbor_env"),
    Variable("HARBOR_ALLOW_HOST_EXEC", "sandbox.allow_host", needs="host"),
    Variable("HARBOR_HOST_ENV_PASSTHROUGH", "sandbox.host_env", _names, needs="host"),
    Variable("HARBOR_SKILL", "agent.kwargs.skills", _skills, needs="openhands"),
    Variable("OPENHANDS_TOOLS", "agent.kwargs.tools", _tools, needs="openhands"),
    Variable("OPENHANDS_SYSTEM_PROMPT_FILE", "agent.kwargs.system_prompt_file", needs="openhands"),
    Variable("ARCTIC_CORTEX_JOB_COMMENT", "trainer.cortex.comment", needs="cortex"),
    Variable("ARCTIC_CORTEX_IDLE_TIMEOUT_SECONDS", "trainer.cortex.idle_timeout_seconds", needs="cortex"),
    Variable("ATTN_IMPLEMENTATION", "trainer.cortex.training_config.attn_implementation", generic=True, needs="cortex"),
    Variable("NUM_TRAIN_GPUS", "trainer.cortex.training_gpus", generic=True, needs="cortex"),
    Variable("NUM_SAMPLING_ENGINES", "trainer.cortex.sampling_gpus", generic=True, needs="cortex"),
    Variable("STARTUP_TIMEOUT", "trainer.cortex.startup_timeout_seconds", generic=True, needs="cortex"),
)
"""The variables are applied in this order, so one that needs an agent or a sandbox follows the one that chooses it."""
UNSUPPORTED = {
    "HARBOR_TASKS": "list the tasks' folders in data.train",
    "HARBOR_REPEAT": "tasks are drawn again and again until trainer.max_training_steps",
    "HARBOR_SKIP_TASK_CHECK": "the first task is always checked",
}
"""The recipe's variables that have no effect here, and what to tell a user who has set one."""


def prompt_with_turns(file: Path, max_turns: int) -> str | None:
    """Return a prompt file's text with `{max_turns}` filled in, or None if the file lacks that placeholder."""
    text = read_text(file, max_bytes=MAX_CONFIG_BYTES)
    if "{max_turns}" not in text:
        return None
    return text.replace("{max_turns}", str(max_turns))
