"""The warehouse and the recipe's variables, through the command line."""

import pytest

from tests.standins.warehouse import warehouse_server
from tests.support import runs
from tests.support.environments import IDLE
from tests.support.simulated import SIMULATED

pytestmark = pytest.mark.slow


def test_a_run_from_the_recipes_variables_is_written_to_the_warehouse(light_job, tmp_path, shared_server):
    folder = tmp_path / "checkpoints"
    env = shared_server | {"SNOWFLAKE_HOME": str(tmp_path), "CKPT_DIR": str(folder), "RUN_NAME": "mine", "LR": "3e-4"}
    env |= {"TRAIN_HARBOR_TASKS": str(light_job.parent / "train"), "MODEL": str(light_job.parent / "model")}
    env |= {"HARBOR_AGENT": "shell", "BATCH_SIZE": "1", "N_ROLLOUTS": "2", "MAX_TURNS": "1"}
    settings = [IDLE, "trainer.backend=torch", "trainer.max_training_steps=2", "trainer.eval_max_tasks=0"]

    def seatrial(*arguments):
        result = runs.seatrial(*arguments, env=env, program=SIMULATED)
        assert result.returncode == 0, result.stderr
        return result.stdout

    with warehouse_server() as server, server.connect(database="FLOW", schema="RL") as admin:
        place = 'database = "FLOW"\nschema = "RL"\n'  # fakesnow's MERGE needs a current schema.
        (toml := tmp_path / "connections.toml").write_text(server.connections_toml() + place)
        toml.chmod(0o600)
        output = seatrial("run", "--from-env", *settings, "warehouse.output=FLOW.RL")
        assert admin.cursor().execute("SELECT STATE, STEPS FROM SEATRIAL_RUNS").fetchall() == [("completed", 2)]
        assert admin.cursor().execute("SELECT COUNT(*) FROM SEATRIAL_EPISODES").fetchall() == [(4,)]
        assert "0 rows to episodes" in seatrial("sync", str(folder))
    assert "trainer.learning_rate=0.0003 (from LR)" in output and (folder / "reward_graph.svg").exists()
    assert (folder / "mine.log").read_text().endswith("Training done!\n")
