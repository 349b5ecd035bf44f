"""The recipe for Slurm, with the real dask-jobqueue. Shell scripts stand in for Slurm, vLLM and the run's processes."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import typer

from seatrial.cli.app import app
from seatrial.cluster.certificates import Certificates
from seatrial.config import load_config
from tests.support.jobs import write_config
from tests.support.processes import descendants, eventually, gone
from tests.support.runs import ROOT

RECORD = """
printf "%q " "${0##*/}" "$@" "keys=${SEATRIAL_RANKS_KEY:-}/${VLLM_API_KEY:-}" >"$CALLS/.$$"
mv "$CALLS/.$$" "$CALLS/$$.${0##*/}"
"""
UNTIL_STOPPED = "exec sleep 600"
STAND_INS = {
    "scontrol": "printf '%s\\n' n1 n2 n3",
    "sbatch": 'cp "$1" "$CALLS/.job.sh"; echo "Submitted batch job $$"',
    "scancel": "",
    "curl": 'grep -qs "^vllm " "$CALLS"/*',
    "srun": 'while [ "$1" != bash ]; do shift; done; SLURMD_NODENAME=n3 SLURM_LOCALID=1 exec "$@"',
    "vllm": f'[ -e "$PYTHONPATH/seatrial_key.py" ] && {UNTIL_STOPPED}',
    "torchrun": UNTIL_STOPPED,
    "seatrial": UNTIL_STOPPED,
    "slow-worker": """trap 'kill $!; sleep 0.2; touch "$CALLS/.ended"; exit' TERM; sleep 600 & wait""",
}


@pytest.fixture
def cluster(tmp_path):
    """The environment of a job on three nodes with two GPUs each."""
    for name in ("bin", "calls"):
        (tmp_path / name).mkdir()
    for name, body in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{RECORD}\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    Certificates.generate().write(tmp_path / "my secrets")
    return os.environ | {
        "PATH": os.pathsep.join([str(tmp_path / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]]),
        "CALLS": str(tmp_path / "calls"),
        "SECRETS": str(tmp_path / "my secrets"),
        "DASK_CONFIG": str(tmp_path / "dask"),
        "SLURM_JOB_NODELIST": "n[1-3]",
        "SLURM_GPUS_ON_NODE": "2",
    }


def calls(tmp_path, *start):
    """The words of each recorded call that begins with these. The last word has the keys in its environment."""
    found = [shlex.split(path.read_text()) for path in (tmp_path / "calls").glob("[0-9]*")]
    return [words[len(start) :] for words in found if tuple(words[: len(start)]) == start]


def parse(verb, arguments):
    return typer.main.get_command(app).commands[verb].make_context(verb, arguments).params


def test_the_job_starts_each_part_with_its_own_key_and_ends_them_all(cluster, tmp_path):
    (tmp_path / "model").mkdir()
    config = write_config(tmp_path, group_size=2)
    env = cluster | {"WORKER_JOBS": "2", "WORKER_OPTIONS": "--cores 4 --partition cpu"}
    command = [ROOT / "deployments/slurm/train.sh", config, "trainer.lora.rank=4"]
    with psutil.Popen(command, env=env, cwd=tmp_path) as job:
        try:
            wanted = {("sbatch",): 2, ("seatrial", "run"): 1, ("torchrun",): 1}
            assert eventually(lambda: all(len(calls(tmp_path, *each)) == count for each, count in wanted.items()), 120)
            children = descendants(job)
        finally:
            job.send_signal(signal.SIGTERM)
    assert job.returncode == 1 and gone(children) and len(calls(tmp_path, "scancel")) == 2

    files = [tmp_path / "my secrets" / name for name in ("ranks.key", "vllm.key")]
    ranks_key, vllm_key = (file.read_text().strip() for file in files)
    assert ranks_key != vllm_key and not any(file.stat().st_mode & 0o077 for file in files)
    assert {words[-1] for name in ("sbatch", "srun") for words in calls(tmp_path, name)} == {"keys=/"}

    ((*arguments, keys),) = calls(tmp_path, "seatrial", "run")
    run = parse("run", arguments)
    settings = load_config(run["config"], run["overrides"])
    assert keys == f"keys={ranks_key}/{vllm_key}" and settings.rollout.certificates == tmp_path / "my secrets"
    assert settings.trainer.vllm.urls == ("http://n3:8000", "http://n3:8001") and settings.trainer.ranks.count == 4
    ((*arguments, _),) = calls(tmp_path, "seatrial", "scheduler")
    assert settings.rollout.workers == "tls://{host}:{port}".format(**parse("scheduler", arguments))
    (ranks,) = calls(tmp_path, "torchrun")
    assert ranks[-2:] == [f"n1:{settings.trainer.ranks.port}", f"keys={ranks_key}/"]
    (server,) = calls(tmp_path, "vllm", "serve", settings.model.name)
    assert server[-5:] == ["--host", "n3", "--port", "8001", f"keys=/{vllm_key}"]
    assert {"--middleware=seatrial_key.RequireKey", "--enable-lora"} <= set(server)

    script = (tmp_path / "calls/.job.sh").read_text()
    assert {"#SBATCH -p cpu", "#SBATCH --cpus-per-task=4", "#SBATCH --mem=128G"} <= set(script.splitlines())
    check_worker_job(script.replace(sys.executable, "slow-worker"), cluster, tmp_path)


def check_worker_job(script, cluster, tmp_path):
    (tmp_path / "disk").mkdir()
    with psutil.Popen(["bash", "-c", script], env=cluster | {"SLURM_TMPDIR": str(tmp_path / "disk")}) as job:
        try:
            assert eventually(lambda: len([each for each in descendants(job) if each.name() == "sleep"]) == 2)
            assert len(list(tmp_path.glob("disk/seatrial.*"))) == 1
        finally:
            job.send_signal(signal.SIGTERM)
    assert (tmp_path / "calls/.ended").exists() and not list(tmp_path.glob("disk/*"))
    worker = parse("worker", calls(tmp_path, "slow-worker", "-m", "seatrial", "worker")[0][:-1])
    assert (worker["address"], str(worker["folder"])) == ("tls://n1:8786", cluster["SECRETS"])


def test_too_few_nodes_are_refused_before_anything_starts(cluster, tmp_path):
    command = [ROOT / "deployments/slurm/train.sh", "seatrial.yaml"]
    result = subprocess.run(command, env=cluster | {"TRAINER_NODES": "3"}, capture_output=True, text=True)
    assert result.returncode == 2 and "one must be left for vLLM" in result.stderr and len(calls(tmp_path)) == 1
