"""`seatrial save`: a kept checkpoint becomes a model that plain transformers or plain peft loads."""

import asyncio
import json
import os
import shutil
import stat
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer

import seatrial
from seatrial import SetupError
from seatrial.base.files import remove_folder
from seatrial.config import Config
from seatrial.runs.manifests import write_manifest
from seatrial.runs.records import Origin
from seatrial.runs.store import RunStore
from seatrial.trainer.backends.local.backend import TorchBackend
from seatrial.trainer.backends.local.engine import Engine
from seatrial.trainer.backends.local.messages import TorchSpec
from seatrial.trainer.faults import log_notice
from seatrial.trainer.protocols import Batch, Example, SampleRequest
from seatrial.training.saving import checkpoint_model
from seatrial.training.saving.model_card import write_model_card
from tests.support.models import CHATML, save_model
from tests.support.recorded import Recorded, played
from tests.support.training import plain_logprobs, plain_model, turn

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
BATCH = Batch((Example((turn([1, 2], [3, 4]),), 1.0), Example((turn([1, 2], [5, 6]),), -1.0)), 1e-2, 1.0)


class InProcess:
    """The real trainer and sampler, without their process."""

    def __init__(self, spec, log):
        self.engine = Engine(log_notice)
        self.spec = spec

    async def start(self):
        self.engine.start(self.spec.for_engine())

    async def sample(self, request):
        return await asyncio.wrap_future(self.engine.sampler.submit(request))

    async def close(self):
        self.engine.sampler.close()

    def __getattr__(self, method):
        return partial(asyncio.to_thread, getattr(self.engine, method))


@pytest.fixture(autouse=True)
def no_worker_process(monkeypatch):
    """A process costs seconds. tests/flows/test_training.py saves through a real one."""

    async def export(request):
        engine = Engine(log_notice)
        engine.export_checkpoint(request)
        return engine.tokenizer(request.model)

    monkeypatch.setattr(checkpoint_model, "export_in_worker", export)


async def trained_run(folder, model, backend_type, **trainer):
    """Trains two steps. Returns the run, still open, and a turn that its sampler gave after each step."""
    config = Config(
        model={"name": model}, data={"train": "tasks"}, run={"dir": folder}, trainer={"device": "cpu", **trainer}
    )
    store = RunStore(config)
    backend = backend_type(TorchSpec(config.model, config.trainer, 0, context_tokens=32), store.trainer_log)
    sampled = {}
    try:
        await backend.start()
        for step in (1, 2):
            await backend.update(BATCH)
            await backend.sync()
            sampled[step] = await backend.sample(SampleRequest((1, 2), 8, 1.0, seed=0))
            await backend.checkpoint(store.checkpoint_path(step))
            await write_manifest(store.checkpoint_path(step))
            store.record_step({"step": step})
    finally:
        await backend.close()
    return store, sampled


def gap(model, sampled):
    return (plain_logprobs(model, [sampled]) - torch.tensor(list(sampled.logprobs))).abs().max().item()


@pytest.fixture
def project(tmp_path):
    """A finished run of format 1, moved with its base model. It has checkpoints of steps 2 and 3."""
    return shutil.copytree(FIXTURE, tmp_path / "project")


@pytest.fixture
def group_umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


async def test_a_checkpoint_of_two_ranks_is_saved_while_its_run_prunes_it(tmp_path, monkeypatch):
    model = save_model(tmp_path / "base")
    store, sampled = await trained_run(
        tmp_path / "run", model, TorchBackend, ranks={"per_node": 2}, freeze=["layers.0"]
    )
    store.record_chat_template(CHATML + "{# mine #}")
    settings = json.loads((store.path / "config.json").read_text())
    settings["trainer"] |= {"device": "cuda:3", "precision": "bfloat16", "sampler": "vllm"}
    (store.path / "config.json").write_text(json.dumps(settings))
    export = checkpoint_model.export_in_worker

    async def prune_and_export(request):
        remove_folder(store.checkpoint_path(1))
        return await export(request)

    monkeypatch.setattr(checkpoint_model, "export_in_worker", prune_and_export)
    out = seatrial.save(store.path, tmp_path / "out", checkpoint=1)
    store.unlock()
    saved = plain_model(out)
    assert gap(saved, sampled[1]) < 1e-4 and gap(saved, sampled[2]) > 1e-2
    assert AutoTokenizer.from_pretrained(out).chat_template.endswith("{# mine #}")
    assert not list(out.glob(".*"))


async def test_a_lora_on_a_tied_head_is_saved_merged_or_as_an_adapter(tmp_path, group_umask):
    model = save_model(tmp_path / "base", tie_word_embeddings=True)
    store, sampled = await trained_run(
        tmp_path / "run", model, InProcess, lora={"rank": 2, "modules": ["q_proj", "lm_head"]}
    )
    store.unlock()
    merged = seatrial.save(store.path, tmp_path / "merged", checkpoint=1)
    adapter = seatrial.save(store.path, tmp_path / "adapter", checkpoint=1, adapter=True)
    for saved in (plain_model(merged), AutoPeftModelForCausalLM.from_pretrained(adapter)):
        assert gap(saved, sampled[1]) < 1e-4 and gap(saved, sampled[2]) > 1e-2
    assert not (adapter / "model.safetensors").exists()
    files = [file for folder in (merged, adapter) for file in folder.rglob("*") if file.is_file()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}
    cards = [file.read_text() for file in files if file.name == "README.md"]
    assert len(cards) == 3 and not any(str(tmp_path) in card for card in cards)


def test_a_moved_run_of_format_1_gives_the_model_that_it_published(project, tmp_path, group_umask):
    run = project / "run"
    (run / "model/model.safetensors").chmod(0o600)
    copied = seatrial.save(run, tmp_path / "copied", checkpoint="best")
    assert stat.S_IMODE((copied / "model.safetensors").stat().st_mode) == 0o640
    assert "step 3" in (copied / "README.md").read_text()

    # The same weights, as a run that continues this one has them, on a machine where the base model lies elsewhere.
    shutil.rmtree(run / "model")
    (run / "checkpoints/step-000003").rename(run / "checkpoints/inherited")
    header = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(header | {"origin": vars(Origin("/gone", 3, 3, 0))}))
    base = (project / "model").rename(tmp_path / "base")
    with pytest.raises(SetupError, match="--base-model"):
        seatrial.save(run, tmp_path / "out", checkpoint=0)
    out = seatrial.save(run, tmp_path / "out", checkpoint=0, base_model=base)
    torch.testing.assert_close(
        load_file(out / "model.safetensors"), load_file(copied / "model.safetensors"), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("out", {"checkpoint": 1}, r"checkpoints of these steps: \[2, 3\]"),
        ("out", {"checkpoint": 0}, "Step 0 is model.name itself"),
        ("out", {"checkpoint": "last"}, "is not a step"),
        ("out", {"checkpoint": 2}, "step 2 is damaged"),
        ("out", {"adapter": True}, "has no adapter"),
        ("train", {}, "exists already"),
        ("job.json", {}, "exists already"),
        ("job.json/out", {}, "cannot be made"),
        ("run/checkpoints/step-000009", {}, "outside the run's"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(project, out, options, message):
    (project / "run/checkpoints/step-000002/.metadata").write_bytes(b"torn")
    before = sorted(project.rglob("*"))
    with pytest.raises(SetupError, match=message):
        seatrial.save(project / "run", project / out, **options)
    assert sorted(project.rglob("*")) == before


def test_a_checkpoints_folder_is_not_taken_for_a_run(project):
    with pytest.raises(SetupError, match="its step in --checkpoint"):
        seatrial.save(project / "run/checkpoints/step-000002", project / "out")


def test_a_folder_that_appears_meanwhile_stays_and_only_our_own_leftovers_go(project, monkeypatch):
    ours, theirs = project / ".out.0123abcd.partial", project / ".download.partial"
    ours.mkdir()
    theirs.mkdir()

    def write_out(*_):
        shutil.copytree(project / "train", project / "out")

    monkeypatch.setattr(checkpoint_model, "write_model_card", write_out)
    with pytest.raises(SetupError, match="meanwhile"):
        seatrial.save(project / "run", project / "out")
    assert sorted(os.listdir(project / "out")) == sorted(os.listdir(project / "train"))
    assert list(project.glob(".*")) == [theirs]


def test_the_card_has_the_scores_and_nothing_private_and_keeps_text_as_text(tmp_path):
    text = "``x`\n\n# <img src=x> [a](b) |"
    run = Recorded(
        tmp_path / "run",
        model="acme/coder-1b",
        agent={"kwargs": {"system_prompt": "private words"}},
        rollout={"stop": [text]},
    )
    settings = json.loads((run.path / "config.json").read_text())
    sources = [f"/private/{text}", "snowflake:SELECT * FROM private", "https://private.example/rows?key=private"]
    settings["data"]["train"] = [{"path": path} for path in sources]
    (run.path / "config.json").write_text(json.dumps(settings))
    for step, reward in ((0, 0.0), (1, 1.0), (2, 0.5)):
        run.add_eval(step, *([played(reward, task=f"private-{number}")] for number in range(8)))
    run.unlock()
    write_model_card(tmp_path, run, 1)
    _, metadata, body = (tmp_path / "README.md").read_text().split("---\n", 2)
    page = MarkdownIt("commonmark").enable("table").render(body)
    assert yaml.safe_load(metadata)["base_model"] == "acme/coder-1b"
    assert "1.000 against 0.000 on 8 tasks" in page and "optimistic" in page and "<strong>1 (saved)" in page
    assert "private" not in page and "<img" not in page and "<a " not in page and page.count("<h1>") == 1
    assert page.count("&lt;img src=x&gt;") == 2
