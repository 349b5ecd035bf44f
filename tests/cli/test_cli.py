import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer

from seatrial.cli.app import app
from seatrial.cli.display import printing_to_stderr
from seatrial.config import load_config
from seatrial.runs.store import RunStore
from tests.support.runs import seatrial


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "seatrial", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "demo" in result.stdout and "typer" in imported
    assert not imported & {"prefect", "harbor", "torch", "transformers", "pydantic", "pandas", "fastapi"}


def test_every_argument_and_option_has_help():
    commands = typer.main.get_command(app).commands
    assert [(name, each.name) for name in commands for each in commands[name].params if not each.help] == []


def test_neither_a_print_nor_a_child_process_can_spoil_a_commands_json(capfd):
    with printing_to_stderr():
        print("a library", flush=True)
        subprocess.run(["echo", "a child"], check=True)
    subprocess.run(["echo", "{}"], check=True)
    assert capfd.readouterr() == ("{}\n", "a library\na child\n")


def test_version():
    assert seatrial("--version").stdout == f"seatrial {version('seatrial')}\n"


def test_init_writes_a_config_that_asks_only_for_tasks(tmp_path):
    assert "seatrial make-tasks REPO tasks" in seatrial("init", cwd=tmp_path).stdout
    result = seatrial("run", "seatrial.yaml", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, "Error: data.train: ./tasks does not exist.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["seatrial.yaml"]


def test_a_run_is_found_by_its_config_and_named_from_above(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("{model: {name: org/model}, data: {train: builtin:python-errors/train}}")
    store = RunStore(load_config("job.yaml"))
    store.close("stopped")
    assert json.loads(seatrial("status", "job.yaml", "--json", cwd=tmp_path).stdout)["dir"] == str(store.path)
    assert f"Did you mean ./runs/{store.path.name}," in seatrial("status", "runs", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["demo", "trainer.max_steps=3"], "Did you mean trainer.max_training_steps?"),
        (["check", "absent.yaml"], "absent.yaml does not exist"),
        (["eval", "."], "cannot be read"),
        (["status", "absent"], "does not exist"),
        (["status", "."], "is not a run folder"),
        (["demo", "x\x1b[2J=1"], "x\\x1b[2J"),
    ],
)
def test_a_mistake_exits_with_2_and_no_traceback(tmp_path, arguments, words):
    result = seatrial(*arguments, cwd=tmp_path)
    assert result.returncode == 2 and words in result.stderr and "Traceback" not in result.stderr
