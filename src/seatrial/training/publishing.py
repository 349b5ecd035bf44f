"""Saves the model of a finished run, and writes the closing summary."""

import shlex
import shutil
from pathlib import Path

from seatrial.base.files import new_folder, read_json, write_json, write_text
from seatrial.base.paths import display_path
from seatrial.gateway.chat import Chat
from seatrial.reporting.comparison.paired import paired_difference, rewards_by_task
from seatrial.runs.best_checkpoint import best_checkpoint
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import was_applied
from seatrial.runs.store import RunStore
from seatrial.training.saving.model_card import write_model_card
from seatrial.training.weights import WeightManager


async def save_final_model(store: RunStore, weights: WeightManager, chat: Chat) -> None:
    """Writes the last step's checkpoint and the `model` folder, unless they are there already."""
    step = store.steps_done()
    await weights.checkpoint(step)
    if store.header().get("model_step") == step and store.model.exists():
        return
    await weights.reach(step)
    with new_folder(store.model) as folder:
        await weights.backend.export(folder)
        save_users_template(folder, chat)
        write_model_card(folder, store, step)
    store.record_model(step)


def save_users_template(folder: Path, chat: Chat) -> None:
    """Replaces a saved model's templates by `model.chat_template`, and declares the tokens that end a reply."""
    if chat.users_template is None:
        return
    write_text(folder / "chat_template.jinja", chat.users_template)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        if (folder / name).exists():
            settings = read_json(folder / name)
            if "chat_template" in settings:
                write_json(folder / name, settings | {"chat_template": chat.users_template}, indent=2)

    generation_file = folder / "generation_config.json"
    generation = {}
    if generation_file.exists():
        generation = read_json(generation_file)
    generation.pop("_from_model_config", None)  # With this, transformers may take config.json's end token instead.
    write_json(generation_file, generation | {"eos_token_id": sorted(chat.stop_tokens)}, indent=2)


def closing_summary(folder: RunFolder) -> list[str]:
    """Lines for the user: how the held-out reward changed, and where the model and the report are."""
    lines = []
    evals = [each for each in folder.evals() if each["avg_score"] is not None]
    if len(evals) > 1 and evals[0]["step"] == 0:
        before = evals[0]
        after = evals[-1]
        change = f"{before['avg_score']:.2f} before training, {after['avg_score']:.2f} after {after['step']} steps"
        lines.append(f"Reward on {after['tasks']} held-out tasks: {change}.")
        paired = paired_difference(rewards_by_task(before), rewards_by_task(after))
        if paired:
            lines.append(paired.sentence("step 0", f"step {after['step']}"))
    lines.append(_describe_model(folder))
    best = best_checkpoint(folder)
    if best and best.step != folder.steps_done():
        run_dir = shlex.quote(display_path(folder.path))
        lines.append(f"{best.sentence()} To use it: seatrial save {run_dir} best-model --checkpoint best")
    lines.append(f"Report: {display_path(folder.report)}")
    return lines


def _describe_model(folder: RunFolder) -> str:
    place = display_path(folder.model)
    if any(map(was_applied, folder.steps())):
        return f"The trained model is in {place}"
    unchanged = "No step changed the weights, so nothing was learned from rewards."
    if folder.warm_start.exists():
        return f"{unchanged} The model in {place} is the warm start's."
    return f"{unchanged} The model in {place} is the one that the run began with."
