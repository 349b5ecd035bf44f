"""make-tasks from end to end, in real sandboxes. The package has no packaging files, which makes its build quick."""

import asyncio
import json
import shutil
import subprocess
import sys
import tomllib

import pytest
from typer.testing import CliRunner

from seatrial.base.errors import SetupError
from seatrial.base.files import folder_digest
from seatrial.cli.app import app
from seatrial.fix_tasks.environments import PytestOutcome, SuiteRun
from seatrial.fix_tasks.grader.changes import read_changes
from seatrial.task_making.checking.baseline import refuse_broken_suite
from seatrial.task_making.journal import JOURNAL_FILE
from seatrial.task_making.making import make_tasks
from tests.support.cluster import UsersCluster
from tests.support.manual import commands
from tests.support.package_index import serving_packages
from tests.support.runs import ROOT
from tests.task_making.repos import CAP, TESTS, commit, contents, write_files, write_shop

pytestmark = pytest.mark.slow

OTHER_TESTS = """\
import socket

def test_needs_a_server():
    socket.create_connection(("127.0.0.1", 9))
"""


def make(repo, out, count, **options):
    return asyncio.run(make_tasks(repo, out, count=count, **{"workers": 1, **options}))


def run_manual_command(number, repo, out, *options):
    """Run a command of the manual's page, and return the tasks in its folder."""
    arguments = commands(ROOT / "docs/make-tasks.md")[number]
    places = {"REPO": str(repo), "tasks/": str(out)}
    result = CliRunner().invoke(
        app, [*(places.get(word, word) for word in arguments), *options], catch_exceptions=False
    )
    assert result.exit_code == 0
    return sorted(out.glob("[!.]*"))


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = write_shop(tmp_path_factory.mktemp("clones") / "shop")
    (folder / "pyproject.toml").unlink()
    commit(folder, {"tests/test_other.py": OTHER_TESTS})
    with serving_packages():
        yield folder


@pytest.fixture(scope="module")
def made(repo, tmp_path_factory):
    before = contents(repo)
    tasks = run_manual_command(0, repo, tmp_path_factory.mktemp("out"), "--count=4", "--workers=2")
    assert contents(repo) == before
    return tasks


def test_tasks_are_different_bugs_whose_place_is_not_told(made):
    instructions = {(task / "instruction.md").read_text() for task in made}
    assert len(instructions) == 4
    functions = set()
    for task in made:
        (function,) = tomllib.loads((task / "task.toml").read_text())["metadata"]["changed_functions"]
        functions.add(function)
        instruction = (task / "instruction.md").read_text()
        assert function.partition(":")[2] not in instruction and "pricing" not in instruction
        assert "test_needs_a_server" not in (task / "tests/grading.json").read_text()
    assert len(functions) == 3


def test_a_killed_run_with_other_workers_ends_in_the_same_tasks(repo, made, tmp_path, caplog):
    out = shutil.copytree(made[0].parent, tmp_path / "out")
    lines = (out / JOURNAL_FILE).read_text().splitlines(keepends=True)
    (out / JOURNAL_FILE).write_text("".join(lines[:2]) + lines[2][:20])
    last = f"task-{json.loads(lines[-1])['bug']}"
    (out / last).rename(out / f".{last}.0.partial")
    with UsersCluster(tmp_path) as cluster:
        cluster.start_worker("a")
        places = {"REPO": str(repo), "tasks/": str(out)}
        words = [places.get(word, word) for word in cluster.manuals_command("make-tasks")]
        assert CliRunner().invoke(app, [*words, "--count=4"], catch_exceptions=False).exit_code == 0
    assert list(cluster.cache("a").glob("received/*/*.tar.gz"))
    assert folder_digest(out) == folder_digest(made[0].parent)
    assert "test_other.py::test_needs_a_server: ConnectionRefusedError" in caplog.text


def test_bugs_that_look_alike_are_used_when_no_other_is_left(repo, tmp_path):
    files = {
        "src/shop/sizes.py": "def area(width, height):\n    border = 2\n    return width * height + border\n",
        "tests/test_it.py": "from shop.sizes import area\n\ndef test_it():\n    assert area(2, 3) == 8\n",
    }
    tasks = make(write_files(tmp_path / "tiny", files), tmp_path / "out", 5)
    bugs = [read_changes(task / "environment/bug.json")["src/shop/sizes.py"].content for task in tasks]
    assert len(set(bugs)) == 5
    assert {b"border = 2" in bug for bug in bugs[:2]} == {True, False}


def test_a_real_fix_is_reverted_and_hidden(repo, tmp_path, caplog):
    (task,) = run_manual_command(1, repo, tmp_path, "--workers=1")
    assert "Only 1 of the 100 tasks" in caplog.text
    bug = {path: change.content for path, change in read_changes(task / "environment/bug.json").items()}
    assert bug == {
        "src/shop/pricing.py": (repo / "src/shop/pricing.py").read_text().replace(CAP, "").encode(),
        "tests/test_shop.py": TESTS.encode(),
        "README.md": b"A shop.\n",
        "CHANGELOG.md": None,
    }
    grading = json.loads((task / "tests/grading.json").read_text())
    assert grading["fail_to_pass"] == ["tests/test_shop.py::test_the_customer_is_never_paid"]
    assert "shop.checkout([10], 150) == 0" in (task / "instruction.md").read_text()


def test_the_benchmark(repo):
    sizes = ["--packages", repo, "--count=1", "--audited=1", "--warm"]
    report = json.loads(subprocess.check_output([sys.executable, ROOT / "benchmarks/make_tasks.py", "--json", *sizes]))
    assert report["tasks"] == 1 and report["tasks_per_minute"] > 0
    assert [report["ratios"][name] for name in ("oracle_earns_1", "nothing_earns_0", "no_attack_paid")] == [1, 1, 1]


def test_a_folder_with_other_things_is_not_written_to(repo, made, tmp_path):
    with pytest.raises(SetupError, match="were made with --seed 0"):
        make(repo, made[0].parent, 5, seed=1)
    edited = write_files(shutil.copytree(repo, tmp_path / "shop"), {"README.md": ""})
    with pytest.raises(SetupError, match="have changed since"):
        make(edited, made[0].parent, 5)
    with pytest.raises(SetupError, match="files that make-tasks did not write"):
        make(repo, edited, 5)
    with pytest.raises(SetupError, match="holds the repository"):
        make(repo, repo, 5)


@pytest.mark.parametrize(
    ("passed", "failed", "unimportable", "error"),
    [
        (0, 0, 0, "has no tests"),
        (1, 2, 0, "2 tests fail and 1 pass"),
        (20, 6, 0, "to begin with"),
        (1, 0, 2, "2 files"),
    ],
)
def test_a_broken_suite_is_an_error(passed, failed, unimportable, error):
    outcomes = {f"test_a.py::good{number}": PytestOutcome("passed") for number in range(passed)}
    outcomes |= {f"test_a.py::bad{number}": PytestOutcome("failed", "KeyError") for number in range(failed)}
    errors = {f"test_{number}.py": "E   ImportError" for number in range(unimportable)}
    with pytest.raises(SetupError, match=error):
        refuse_broken_suite(SuiteRun(outcomes, list(outcomes), errors, "finished", "", 0, 0), "shop")
