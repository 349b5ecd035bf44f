"""The wheel, away from the checkout. Its dependencies are this environment's, which take minutes to install."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.repos import git
from tests.support.runs import ROOT, write_job

pytestmark = pytest.mark.slow


def uv(*arguments):
    program = shutil.which("uv") or ROOT / ".tools/bin/uv"
    subprocess.run([program, "-q", *arguments, "--python", sys.executable], check=True)


def files_in(site):
    found = (path for path in (site / "seatrial").rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(site)): path.read_bytes() for path in found}


def test_a_wheel_and_a_git_url_install_the_same_and_train_beside_the_users_own_tasks(tmp_path, shared_server):
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "tests", "examples")
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=lambda at, names: ignored(at, names) | ({"runs"} if at == str(ROOT) else set()),
    )
    git(source, "init", "-q")
    git(source, "add", "-A")
    git(source, "commit", "-q", "-m", "All")
    uv("build", source, "--out-dir", tmp_path / "dist")  # The wheel is made from the source archive.
    (wheel,) = tmp_path.glob("dist/*.whl")
    for site, what in (("wheel", wheel), ("git", f"seatrial @ git+file://{source}")):
        uv("pip", "install", "--no-deps", "--target", tmp_path / site, what)
    files = files_in(tmp_path / "wheel")
    assert files == files_in(tmp_path / "git")
    wanted = ["skills/seatrial/SKILL.md", "deployments/prefect.yaml", "config/schema.json", "demo.yaml", "py.typed"]
    assert {f"seatrial/{name}" for name in wanted} <= files.keys()

    job = write_job(project := tmp_path / "project")
    (project / "train").rename(project / "tasks")
    for name in ("tasks.py", "flows.py", "trainer.py"):
        (project / name).write_text("raise SystemExit('This is a file of the user.')")
    paths = os.pathsep.join([str(tmp_path / "wheel"), shared_server["PYTHONPATH"]])
    options = {"cwd": project, "env": shared_server | {"PYTHONPATH": paths}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import seatrial; print(seatrial.__file__)"], **options)
    settings = ["data.train=tasks", "run.dir=run", "trainer.max_training_steps=1", "trainer.eval_max_tasks=0"]
    settings += ["rollout.tasks_per_step=1", "rollout.group_size=2"]
    output = subprocess.check_output([tmp_path / "wheel/bin/seatrial", "run", job, *settings], **options)
    assert where.startswith(str(tmp_path / "wheel") + os.sep) and output.endswith("Training done!\n")
    assert "<svg" in (project / "run/report.html").read_text()
