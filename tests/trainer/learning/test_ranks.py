"""Several ranks, on gloo."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from seatrial.base.errors import SeatrialError, SetupError, TransientError
from seatrial.trainer.backends.local import nodes
from seatrial.trainer.backends.local.backend import TorchBackend
from seatrial.trainer.backends.local.messages import TorchSpec
from seatrial.trainer.config import ModelConfig, RanksConfig, TrainerConfig
from seatrial.trainer.learning.checkpoints import load_checkpoint
from seatrial.trainer.protocols import Example, SampleRequest
from tests.support.ports import free_port
from tests.support.processes import descendants, gone, until
from tests.support.runs import ROOT
from tests.support.training import (
    batch,
    ladders,
    learner,
    plain_logprobs,
    plain_model,
    relative_error,
    turn,
    weights_of,
)

KEY = "a key for the tests"
CUSTOM_LOSS = {"algorithm": "custom_algorithm:cispo"}
# With two updates a batch, the first has nested trunks. The second has one row, so one rank has nothing to compute.
EXAMPLES = [
    *ladders()[1:],
    Example((turn([1, 2, 3], [4, 5]), turn([1, 9, 9], range(7, 30))), 1.0),
    Example((turn([1, 2, 7], range(10, 20)),), -0.5),
    *[Example((turn([1, 2, 3], [4, 6]),), 0.75)] * 4,
    Example((turn([1, 2, 3], [4]),), -1.0),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings", "sequence_parallel", "tolerance"),
    [
        ("qwen3", {"activation_checkpointing": True, "loss": {"kl_coefficient": 0.1, "algorithm": "gspo"}}, 1, 1e-3),
        (
            "qwen3.5",
            {"lora": {"rank": 4}, "precision": "bfloat16", "loss": CUSTOM_LOSS},
            1,
            0.3,
        ),
        ("qwen3.5", {"activation_checkpointing": True}, 2, 1e-3),
    ],
)
async def test_two_ranks_train_as_one_and_resume_on_one(
    model_folder, tmp_path, monkeypatch, architecture, settings, sequence_parallel, tolerance
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    # With so large an epsilon, a step is proportional to its gradient.
    settings = {
        **settings,
        "adam_epsilon": 1.0,
        "max_grad_norm": None,
        "updates_per_batch": 2,
        "micro_batch_tokens": 14,
    }
    ranks = {"per_node": 2, "sequence_parallel": sequence_parallel}
    folder, config = model_folder(architecture), TrainerConfig(device="cpu", ranks=ranks, **settings)
    backend = TorchBackend(TorchSpec(ModelConfig(name=folder), config, 0, 100), tmp_path / "log")
    one, resumed = learner(folder, **settings), learner(folder, **settings)
    initial = weights_of(one.policy.model)
    try:
        await backend.start()
        for _ in range(2):
            ours, right = await backend.update(batch(EXAMPLES)), one.update(batch(EXAMPLES))
            for name in right.keys() - {"tokens_computed", "clip_fraction"}:
                assert ours[name] == pytest.approx(right[name], rel=tolerance, abs=tolerance / 10), name
        await backend.checkpoint(tmp_path / "checkpoint")
        await backend.restore(tmp_path / "checkpoint")
        await backend.sync()
        await backend.export(tmp_path / "model")
        await backend.save_weights(tmp_path / "weights")
        sampled = await backend.sample(SampleRequest((1, 2, 3), 6, 1.0, 0))
        ranks = descendants(psutil.Process(), "seatrial.trainer.backends.local.worker")
        max(ranks, key=lambda process: process.create_time()).terminate()
        await until(lambda: not backend.alive)
        with pytest.raises(TransientError, match=r"Rank \d of the trainer ended with status -15"):
            await backend.update(batch(EXAMPLES))
        assert len(ranks) == 2 and gone(ranks) and not backend.alive
    finally:
        await backend.close()
    exported = plain_logprobs(plain_model(tmp_path / "model"), [sampled]).tolist()
    assert sampled.version == 2 and sampled.logprobs == pytest.approx(exported, abs=tolerance)
    assert list((tmp_path / "weights").glob("*.safetensors"))
    load_checkpoint(resumed, tmp_path / "checkpoint")
    for trainer in (one, resumed):
        trainer.update(batch(EXAMPLES))
    assert relative_error(*(weights_of(each.policy.model) - initial for each in (resumed, one))) < tolerance


TWO_NODES = """
import asyncio, json, os, pathlib, subprocess, sys
from seatrial.trainer.config import ModelConfig, TrainerConfig
from seatrial.trainer.protocols import Batch, Example, Turn
from seatrial.trainer.backends.local.backend import TorchBackend
from seatrial.trainer.backends.local.messages import TorchSpec
from tests.support.startup.fork_server import forking
from tests.support.startup.servers import running_fork_servers

async def main(model, folder):
    config = TrainerConfig(device="cpu", ranks={"nodes": 2})
    backend = TorchBackend(TorchSpec(ModelConfig(name=model), config, 0, 100), pathlib.Path(folder, "log"))
    examples = [Example((Turn((1, 2, each), (4, 5), None, "stop", 0),), each) for each in (1, 2)]
    for life in range(2):
        await backend.start()
        print(json.dumps(await backend.update(Batch(tuple(examples), 0.01, 1.0))))
    await backend.close()

torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 1 --max-restarts 5"
command = [sys.executable, *torchrun.split(), "-m", "seatrial.trainer.join", "127.0.0.1:29400"]
with running_fork_servers():  # The tests' own are in other namespaces.
    node = subprocess.Popen(command, env=os.environ | forking("seatrial.trainer.join"))
    asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap, to keep torchrun's store on loopback")
def test_a_node_under_torchrun_joins_and_joins_again(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv(nodes.KEY_VARIABLE, KEY)
    apart = "bwrap --dev-bind / / --proc /proc --unshare-net --unshare-pid --die-with-parent".split()  # noqa: SIM905
    command = [*apart, sys.executable, "-c", TWO_NODES, model_folder(), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    right = learner(model_folder()).update(batch([Example((turn([1, 2, each], [4, 5]),), each) for each in (1, 2)]))
    norms = [json.loads(line)["grad_norm"] for line in done.stdout.splitlines() if line.startswith("{")]
    assert norms == pytest.approx([right["grad_norm"]] * 2, rel=1e-4), done.stderr


async def test_a_node_with_another_key_is_turned_away_and_told(monkeypatch):
    port = free_port()
    config = RanksConfig(nodes=2, port=port, join_seconds=2)
    monkeypatch.delenv(nodes.KEY_VARIABLE, raising=False)
    with pytest.raises(SetupError, match=nodes.KEY_VARIABLE):
        await nodes.accept_remote_workers(config, print)
    monkeypatch.setenv(nodes.KEY_VARIABLE, KEY)
    gathering = asyncio.create_task(nodes.accept_remote_workers(config, print))
    await asyncio.sleep(0.5)
    with socket.create_connection(("127.0.0.1", port)) as connection, pytest.raises(SetupError, match="not the driver"):
        await asyncio.to_thread(nodes.authenticate_to_driver, connection, b"another key altogether", 0, 1)
    with pytest.raises(SeatrialError, match=r"Only 0 of .* turned away.*torchrun"):
        await gathering


def test_a_node_leaves_when_no_driver_comes(monkeypatch):
    monkeypatch.setenv(nodes.KEY_VARIABLE, KEY)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = [
            sys.executable,
            "-m",
            "seatrial.trainer.join",
            f"127.0.0.1:{closed.getsockname()[1]}",
            "--wait",
            "0.1",
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "No driver" in done.stderr) == (0, True)
