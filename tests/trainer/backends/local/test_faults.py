"""Hangs, lack of memory, full disks and busy GPUs."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from seatrial.base.errors import SeatrialError, TransientError
from seatrial.trainer.backends.local.backend import TorchBackend
from seatrial.trainer.backends.local.messages import TorchSpec
from seatrial.trainer.backends.machine import wait_for_gpus
from seatrial.trainer.config import ModelConfig, TrainerConfig
from seatrial.trainer.model.saving import save_weights
from seatrial.trainer.protocols import Example, SampleRequest
from tests.support.processes import gone, trainer_of, working_process
from tests.support.startup.fork_server import forking
from tests.support.training import batch, learner, plain_model, relative_error, turn, weights_of

EXAMPLES = [Example((turn([1, 2, index], range(10, 20)),), index - 3.5) for index in range(8)]


def with_room_for(trainer, tokens):
    """The real allocator fails in the backward pass of a larger pack, when part of the gradient has been added."""

    def watch(module, inputs, output):
        if output.requires_grad and output.shape[1] > tokens:
            output.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))

    trainer.policy.model.get_input_embeddings().register_forward_hook(watch)
    return trainer


def test_running_out_of_memory_halves_the_pass_and_changes_no_result(model_folder, caplog):
    settings = {"updates_per_batch": 2, "adam_epsilon": 1e-3}
    roomy, tight = learner(model_folder(), **settings), with_room_for(learner(model_folder(), **settings), 15)
    initial = weights_of(roomy.policy.model)
    assert [each.update(batch(EXAMPLES))["optimizer_steps"] for each in (roomy, tight)] == [2, 2]
    assert relative_error(weights_of(tight.policy.model) - initial, weights_of(roomy.policy.model) - initial) < 1e-4
    assert "out of memory. Going on with trainer.micro_batch_tokens=21" in caplog.text
    caplog.clear()
    tight.update(batch(EXAMPLES))
    assert not caplog.text


def test_an_episode_that_does_not_fit_is_named(model_folder):
    trainer = with_room_for(learner(model_folder()), 5)
    with pytest.raises(SeatrialError, match="single episode of 13 tokens"):
        trainer.update(batch(EXAMPLES))
    assert torch.equal(weights_of(trainer.policy.model), weights_of(plain_model(model_folder())))


@pytest.mark.slow
async def test_hangs_and_kills_are_healed_and_long_work_is_left_alone(model_folder, tmp_path, caplog):
    # The fork server imports torch for its first fork, which would count as a stall.
    subprocess.run([sys.executable, "-c", "pass"], env=os.environ | forking("-c"), check=True)
    config = TrainerConfig(device="cpu", stall_seconds=4)
    backend = TorchBackend(TorchSpec(ModelConfig(name=model_folder()), config, 0, 10**6), tmp_path / "log")
    try:
        await backend.start()
        endless = asyncio.create_task(backend.sample(SampleRequest((1,), 900_000, 1.0, 0)))
        assert not (await asyncio.wait([endless], timeout=5))[0]
        process = working_process(trainer_of(psutil.Process()))
        process.suspend()
        with pytest.raises(TransientError, match="sampler made no progress for 4 s"):
            await endless
        assert gone([process]) and not backend.alive

        await backend.start()
        update = asyncio.create_task(backend.update(batch(EXAMPLES * 100)))
        working_process(trainer_of(psutil.Process())).kill()
        with pytest.raises(TransientError, match="status -9"):
            await update
        assert "micro_batch_tokens=41" in caplog.text

        await backend.start()
        assert (await backend.update(batch(EXAMPLES)))["tokens_computed"] == 2 + 8 * 10
        # The process lives and reports, but its main thread waits for ever.
        os.mkfifo(tmp_path / ".metadata")
        began = time.monotonic()
        with pytest.raises(TransientError, match="trainer made no progress"):
            await backend.restore(tmp_path)
        assert time.monotonic() - began >= 4
    finally:
        await backend.close()


FILL_THE_DISK = """
import sys, pathlib, shutil, seatrial
from seatrial.trainer.learning.checkpoints import save_checkpoint
from seatrial.trainer.faults import explained
from seatrial.trainer.model.saving import export, save_weights
from tests.support.training import learner
trainer, folder = learner(sys.argv[1]), pathlib.Path(sys.argv[2], "out")
for save, what in ((save_checkpoint, trainer), (export, trainer.policy), (save_weights, trainer.policy)):
    try:
        save(what, folder)
    except BaseException as error:
        print(type(explained(error)).__name__)
    shutil.rmtree(folder)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap, for a small disk")
def test_a_full_disk_is_called_so(model_folder, tmp_path):
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", "32768", "--tmpfs", tmp_path]
    command = [*small_disk, sys.executable, "-c", FILL_THE_DISK, model_folder(), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | forking("-c"))
    assert done.stdout.split() == ["DiskFullError"] * 3, done.stderr


async def test_busy_gpus_are_waited_for(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat {tmp_path}/report\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "report").write_text("GPU-a, 1024\nGPU-b, 80000\nGPU-c, [N/A]\n")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    caplog.set_level(logging.INFO, "seatrial")
    await wait_for_gpus(["GPU-b", "GPU-c"], 2 << 30, 0)
    with pytest.raises(SeatrialError, match=r"needs 2\.0 GiB .* GPU-a has 1\.0"):
        await wait_for_gpus(["GPU-a", "GPU-b"], 2 << 30, 0)
    waiting = asyncio.create_task(wait_for_gpus(["GPU-a"], 2 << 30, 3))
    while "Waiting for busy GPUs" not in caplog.text and not waiting.done():
        await asyncio.sleep(0.01)
    (tmp_path / "report").write_text("GPU-a, 4096\n")
    await waiting


def test_weights_for_another_sampler_are_in_the_arithmetics_dtype(model_folder, tmp_path):
    save_weights(learner(model_folder(), precision="bfloat16").policy, tmp_path / "full")
    saved, published = load_file(tmp_path / "full/model.safetensors"), load_file(f"{model_folder()}/model.safetensors")
    assert saved.keys() == published.keys()
    assert all(torch.equal(saved[name], published[name].bfloat16()) for name in saved)
    save_weights(learner(model_folder(), lora={"rank": 2}).policy, tmp_path / "lora")
    assert [file.name for file in (tmp_path / "lora").glob("*.safetensors")] == ["adapter_model.safetensors"]
