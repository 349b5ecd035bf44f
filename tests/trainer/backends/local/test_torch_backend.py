import asyncio
import os

import psutil
import pytest

from seatrial.base.errors import SetupError, TransientError
from seatrial.trainer.backends.local.backend import TorchBackend
from seatrial.trainer.backends.local.messages import TorchSpec
from seatrial.trainer.config import ModelConfig, TrainerConfig
from seatrial.trainer.protocols import Example, SampleRequest
from tests.support.processes import gone, trainer_of, working_process
from tests.support.training import batch, plain_logprobs, plain_model

pytestmark = pytest.mark.slow


async def test_a_killed_trainer_is_a_transient_fault_and_restores(model_folder, tmp_path):
    spec = TorchSpec(ModelConfig(name=model_folder()), TrainerConfig(device="cpu"), seed=0, context_tokens=60_000)
    backend, request = TorchBackend(spec, tmp_path / "log"), SampleRequest((1, 2, 3), 6, 1.0, 0)
    try:
        await backend.start()
        await backend.update(batch([Example((await backend.sampler.sample(request),), -1.0)]))
        await backend.sync()
        await backend.checkpoint(tmp_path / "checkpoint")
        trained = await backend.sampler.sample(request)
        endless = asyncio.create_task(backend.sampler.sample(SampleRequest((1,), 50_000, 1.0, 0)))
        await backend.update(batch([]))  # It is answered while the sampler is busy.
        trainer_of(psutil.Process()).kill()
        with pytest.raises(TransientError, match="status -9"):
            await endless
        assert not backend.alive
        await backend.start()
        await backend.restore(tmp_path / "checkpoint")
        await backend.sync()
        assert await backend.sampler.sample(request) == trained and trained.version == 1
        process = working_process(trainer_of(psutil.Process()))
    finally:
        await backend.close()
    assert gone([process])


async def test_sizing_needs_no_weights_and_names_every_problem(model_folder, tmp_path):
    (tmp_path / "config.json").write_text(open(f"{model_folder()}/config.json").read())  # noqa: SIM115
    config = TrainerConfig(device="cuda:99", freeze=["lm_haed"])
    backend = TorchBackend(TorchSpec(ModelConfig(name=str(tmp_path)), config, seed=0), tmp_path / "log")
    try:
        with pytest.raises(SetupError, match=r"(?s)trainer\.device: cuda:99.*Did you mean lm_head"):
            await backend.measure()
    finally:
        await backend.close()


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["accelerate", "harbor", "peft", "prefect", "psutil", "pydantic", "tenacity"]))
"""
OWN_LOSS = """
import sys
import seatrial.trainer.join

assert sys.modules["pydantic"] is None

def likelihood(tokens):
    return -tokens.logprobs

def doubled(tokens):
    return 2 + 0 * tokens.advantages
"""


@pytest.mark.usefixtures("ordinary_trainers")
async def test_a_worker_without_pydantic_trains_a_loss_from_the_working_directory(model_folder, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WITHOUT_EXTRAS)
    paths = [str(tmp_path / "site"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, paths)))
    monkeypatch.chdir(tmp_path)
    config = TrainerConfig(device="cpu", loss={"algorithm": "own_loss:likelihood", "correction": "own_loss:doubled"})
    backend = TorchBackend(TorchSpec(ModelConfig(name=model_folder()), config, seed=0), tmp_path / "log")
    try:
        (problem,) = (await backend.inspect(100, 1, trains=True)).problems
        assert "trainer.loss.algorithm: own_loss:likelihood cannot be imported" in problem
        assert (await backend.inspect(100, 1, trains=False)).problems == ()
        (tmp_path / "own_loss.py").write_text(OWN_LOSS)
        assert (await backend.inspect(100, 1, trains=True)).problems == ()
        assert (await backend.tokenizer()).chat_template
        await backend.start()
        sampled = await backend.sample(SampleRequest((1, 2, 3), 6, 1.0, 0))
        metrics = await backend.update(batch([Example((sampled,), 0.0)]))
        await backend.checkpoint(tmp_path / "checkpoint")
        await backend.export(tmp_path / "model")
    finally:
        await backend.close()
    assert metrics["loss"] == pytest.approx(-2 * sum(sampled.logprobs) / len(sampled.logprobs), rel=1e-4)
    assert plain_logprobs(plain_model(tmp_path / "model"), [sampled]).sum() > sum(sampled.logprobs)
