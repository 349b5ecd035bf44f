"""Certificates, addresses and settings: what is refused, and how it is said."""

import shutil
import stat
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from seatrial.base.errors import SetupError
from seatrial.cli.app import app
from seatrial.cluster.certificates import Certificates
from seatrial.config import load_config
from seatrial.rollout.workers.runner import check_workers


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path):
    run("certificates", tmp_path / "keys")
    return tmp_path / "keys"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "job.yaml").write_text("model: {name: a/b}\ndata: {train: .}\nrun: {dir: run}")
    return lambda *overrides: load_config(tmp_path / "job.yaml", overrides)


def test_only_the_owner_can_read_them_and_they_are_never_overwritten(folder):
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    before = Certificates.read(folder, "DIR")
    assert "PRIVATE" not in repr(before)
    with pytest.raises(SetupError, match="has certificates already"):
        run("certificates", folder)
    assert Certificates.read(folder, "DIR") == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_copy_that_went_through_windows_works(folder, encoding):
    for path in folder.iterdir():
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    Certificates.read(folder, "DIR")


def test_a_set_that_cannot_work_or_is_exposed_is_refused(folder, tmp_path):
    def refusal(folder):
        with pytest.raises(SetupError) as caught:
            run("worker", "tls://127.0.0.1:1", "--wait=0", f"--certificates={folder}")
        return str(caught.value)

    assert "ca.pem does not exist" in refusal(tmp_path)
    Certificates.generate(days=0).write(tmp_path / "old")
    assert "expired" in refusal(tmp_path / "old")
    for name in ("ca.pem", "key.pem"):
        mixed = shutil.copytree(folder, tmp_path / f"mixed-{name}")
        shutil.copy(tmp_path / "old" / name, mixed)
        assert "cannot be used" in refusal(mixed)
        (mixed / name).write_text("not a certificate é")
        assert "cannot be used" in refusal(mixed)
    (folder / "key.pem").chmod(0o644)
    assert "chmod 600" in refusal(folder)
    with pytest.raises(SetupError, match="--certificates is required"):
        run("scheduler")


@pytest.mark.parametrize(
    ("given", "meant"),
    [("2", 2), ("'3'", 3), ("null", 0), ("head:9", "tls://head:9"), ("tls://[::1]/", "tls://[::1]:8786")],
)
def test_workers_are_a_count_or_an_address(load, given, meant):
    assert load(f"rollout.workers={given}", "rollout.certificates=keys").rollout.workers == meant


@pytest.mark.parametrize("given", ["-1", "1.5", "true", "two", "tcp://head:8786", "tls://head:x", "tls://a:b@head:1"])
def test_other_values_are_refused(load, given):
    with pytest.raises(SetupError, match=r"rollout\.workers"):
        load(f"rollout.workers={given}", "rollout.certificates=keys")


def test_an_address_needs_certificates_outside_the_run_folder(load, folder):
    with pytest.raises(SetupError, match=r"set rollout\.certificates"):
        load("rollout.workers=tls://head:8786")
    with pytest.raises(SetupError, match="Keep the certificates elsewhere"):
        check_workers(load("rollout.workers=head:1", f"rollout.certificates={folder}", f"run.dir={folder.parent}"))


def test_a_run_without_workers_imports_no_dask():
    code = (
        "import sys, seatrial.cli, seatrial.training.components; assert not {'dask', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
