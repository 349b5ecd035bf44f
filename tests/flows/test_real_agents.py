"""Each real agent under the whole flow, with the real sampler. The model is random, so it only talks nonsense."""

import json

import httpx
import pandas as pd
import pytest

from tests.support.models import byte_tokenizer, published_template, save_model
from tests.support.repos import smith_row, write_repo
from tests.support.runs import seatrial, status
from tests.support.startup.fork_server import forking

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("agent", ["openhands", "mini-swe-agent", "terminus-2"])
def test_rows_and_an_agents_name_are_enough_for_one_command(tmp_path, shared_server, prefect_url, agent):
    pd.DataFrame([smith_row(write_repo(tmp_path / "repos/acme/geo"))]).to_parquet(tmp_path / "rows.parquet")
    config = {
        "model": {"name": save_model(tmp_path / "model", tokenizer=byte_tokenizer(published_template("qwen2_5")))},
        "data": {"train": "rows.parquet", "repos": "repos"},
        "agent": {"name": agent, "kwargs": {"system_prompt": "Find it."} if agent == "openhands" else {}},
        "rollout": {"tasks_per_step": 1, "group_size": 2, "max_turns": 2, "max_tokens": 8},
        "trainer": {"max_training_steps": 1},
        "run": {"dir": "run"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = seatrial("run", "config.json", cwd=tmp_path, env=shared_server | forking("seatrial"))
    errors = result.stderr.partition("nanobind: leaked")[0]  # A fork reports its frozen Triton objects at exit.
    assert (result.returncode, errors) == (0, "")
    log = (tmp_path / "run/run.log").read_text()
    not_logged = [line for line in result.stdout.splitlines() if line.removeprefix("Warning: ") not in log]
    assert not not_logged, "no library prints into the output; test_environment.py checks their imports"
    (step,) = status(tmp_path / "run")["steps"]
    assert (step["graded"], step["rewards"]["file_f1"]) == (2, 0) and step["logprob_gap"] < 1e-3
    latest = httpx.post(f"{prefect_url}/logs/filter", json={"sort": "TIMESTAMP_DESC"}, trust_env=False)
    assert "sk-seatrial" not in latest.raise_for_status().text
