"""Writes a saved model's README.md: what it was trained on, with which settings, and what it scored.

A card travels with its model, perhaps to the public. So it shows only the settings that are listed here, and of a path
only the last name. It shows no agent options, queries, addresses or task names.
"""

import json
import re
from pathlib import Path
from typing import Any

from seatrial.base.files import write_text
from seatrial.base.text import printable
from seatrial.config.sections.data import source_prefix
from seatrial.config.warehouse import SNOWFLAKE
from seatrial.reporting.comparison.paired import paired_difference, rewards_by_task
from seatrial.runs.best_checkpoint import OPTIMISTIC, best_evaluation
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import settings, was_applied

_SETTINGS = (
    "agent.name",
    "rollout.tasks_per_step",
    "rollout.group_size",
    "rollout.max_turns",
    "rollout.max_tokens",
    "rollout.max_context",
    "rollout.temperature",
    "rollout.stop",
    "rollout.curriculum",
    "rollout.reward_function",
    "trainer.backend",
    "trainer.loss.algorithm",
    "trainer.loss.advantage",
    "trainer.loss.kl_coefficient",
    "trainer.learning_rate",
    "trainer.warmup_steps",
    "trainer.max_staleness",
    "trainer.freeze",
    "trainer.eval_temperature",
    "trainer.eval_samples",
    "run.seed",
)
_LORA_SETTINGS = ("trainer.lora.rank", "trainer.lora.alpha", "trainer.lora.modules")
_TEMPLATE_VARIABLES = "model.chat_template_kwargs."
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MOST_EVALUATIONS = 20


def write_model_card(folder: Path, run: RunFolder, step: int) -> None:
    """Describes the model in `folder`, which has the weights of `step`. An adapter inside it gets a card too."""
    for each in (folder, folder / "adapter"):
        if each.is_dir():
            is_adapter = (each / "adapter_config.json").exists()
            write_text(each / "README.md", _card(run, step, is_adapter=is_adapter), sync=False)


def _card(run: RunFolder, step: int, *, is_adapter: bool) -> str:
    values = settings(run)
    sections = [
        _metadata(values, is_adapter=is_adapter),
        f"# {_code(_base_name(values))}, trained with Seatrial",
        _origin(run, values, step, is_adapter=is_adapter),
        "## Scores",
        _scores(run, step),
        "## Data",
        _data(run, values),
        "## Settings",
        _settings(values),
    ]
    return "\n\n".join(sections) + "\n"


def _metadata(values: dict[str, Any], *, is_adapter: bool) -> str:
    """The block that the Hugging Face Hub reads."""
    lines = ["---", f"library_name: {'peft' if is_adapter else 'transformers'}", "pipeline_tag: text-generation"]
    if _HUB_NAME.fullmatch(values["model.name"]):
        lines.append(f"base_model: {json.dumps(values['model.name'])}")
    lines += ["tags: [seatrial, reinforcement-learning]", "---"]
    return "\n".join(lines)


def _base_name(values: dict[str, Any]) -> str:
    name: str = values["model.name"]
    if _HUB_NAME.fullmatch(name):
        return name
    return Path(name).name


def _origin(run: RunFolder, values: dict[str, Any], step: int, *, is_adapter: bool) -> str:
    kind = "This LoRA adapter" if is_adapter else "This model"
    sentences = [f"{kind} has the weights of step {step} of the reinforcement learning run {_code(run.id[:12])}."]
    if step and not any(was_applied(each) for each in run.steps() if each["step"] <= step):
        sentences.append("None of those steps changed the weights.")
    if values.get("trainer.lora.rank") and not is_adapter:
        sentences.append("The run trained a LoRA, which is merged into these weights.")
    if values.get("model.revision"):
        sentences.append(f"The base model's revision is {_code(values['model.revision'])}.")
    if run.origin():
        sentences.append(
            f"The run began with weights that earlier runs had trained for {run.first_version()} steps. "
            "Their data and settings are not listed here."
        )
    elif values.get("data.warm_start"):
        sentences.append("Before the first step, the model was fine-tuned on demonstrations.")
    if values.get("model.chat_template"):
        sentences.append("It was trained with `chat_template.jinja`, and not with the base model's template.")
    sentences.append("The licences of the base model and of the data apply to it.")
    return " ".join(sentences)


def _scores(run: RunFolder, step: int) -> str:
    evaluations = [each for each in run.evals() if each.get("avg_score") is not None]
    by_step = {each["step"]: each for each in evaluations}
    paragraphs = []
    if step not in by_step:
        paragraphs.append(f"Step {step} was not evaluated.")
    elif step and 0 in by_step:
        change = paired_difference(rewards_by_task(by_step[0]), rewards_by_task(by_step[step]))
        if change:
            paragraphs.append(change.sentence("step 0", f"step {step}"))
    trained = [each for each in evaluations if each["step"]]
    best = best_evaluation(trained)
    if best and best["step"] == step and len(trained) > 1:
        paragraphs.append(f"No evaluated step after step 0 scored higher. {OPTIMISTIC}")
    if evaluations:
        paragraphs.append(_score_table(evaluations, step))
    return "\n\n".join(paragraphs)


def _score_table(evaluations: list[dict[str, Any]], step: int) -> str:
    """A long run shows its first evaluation, its last ones, and that of the saved step."""
    shown = {0, step, *(each["step"] for each in evaluations[-_MOST_EVALUATIONS:])}
    lines = ["| step | mean reward on held-out tasks | standard error | tasks | errored rollouts |", "|---" * 5 + "|"]
    for each in evaluations:
        if each["step"] not in shown:
            continue
        label = f"**{step} (saved)**" if each["step"] == step else each["step"]
        error = "-" if each.get("standard_error") is None else f"{each['standard_error']:.3f}"
        lines.append(f"| {label} | {each['avg_score']:.3f} | {error} | {each['tasks']} | {each.get('errored', 0)} |")
    return "\n".join(lines)


def _data(run: RunFolder, values: dict[str, Any]) -> str:
    tasks = run.tasks()
    trained = ", ".join(map(_source, values.get("data.train") or []))
    held_out = ", ".join(map(_source, values.get("data.eval") or [])) or "the same sources"
    if tasks is None:
        return f"- Training tasks: from {trained}."
    lines = [f"- Training tasks: {len(tasks.train)}, from {trained}."]
    if tasks.eval:
        lines.append(f"- Held-out tasks: {len(tasks.eval)}, from {held_out}.")
    return "\n".join(lines)


def _source(source: dict[str, Any]) -> str:
    """Names a source of tasks without its folder, its host, or its table or query."""
    path: str = source["path"]
    prefix = source_prefix(path)
    if prefix == SNOWFLAKE:
        return "a Snowflake table"
    is_local = path.removeprefix(prefix).startswith("/") and "://" not in path
    if "://" in path and prefix != "hf:":
        return "a remote source"
    text = _code(Path(path).name if is_local else path)
    details = [f"{key} {_code(source[key])}" for key in ("revision", "split", "weight") if source.get(key) is not None]
    if source.get("rows", ":") != ":":
        details.append(f"rows {_code(source['rows'])}")
    if details:
        text += f" ({', '.join(details)})"
    return text


def _settings(values: dict[str, Any]) -> str:
    keys = list(_SETTINGS)
    if values.get("trainer.lora.rank"):
        keys += _LORA_SETTINGS
    shown = {key: values[key] for key in keys if values.get(key) not in (None, [])}
    for key, value in values.items():
        if key.startswith(_TEMPLATE_VARIABLES):  # A server needs these. One that is text could be a private prompt.
            shown[key] = value if isinstance(value, bool | int | float) else "(not shown)"
    return "\n".join(f"- {_code(key)}: {_code(value)}" for key, value in shown.items())


def _code(value: object) -> str:
    """Shows any text as it is, on one line, in a code span that the text cannot end."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = " ".join(printable(text).split())
    if "`" not in text:
        return f"`{text}`"
    fence = "`" * (1 + max(len(run) for run in re.findall("`+", text)))
    return f"{fence} {text} {fence}"
