"""Folders on their way to a worker, and logs on their way back."""

import asyncio
import os

import pytest

from seatrial.base.errors import SeatrialError
from seatrial.base.files import folder_digest
from seatrial.cluster import files
from seatrial.cluster.files import FileReceiver, FileSender, pack_folder, unpack_folder
from seatrial.cluster.link import Link, LinkLostError
from tests.support.tasks import write_task


@pytest.fixture
async def link():
    """A link to a `FileSender`."""
    sender = FileSender()
    handlers = {"list_files": sender.list_files, "read_chunk": sender.read_chunk}
    links = []
    server = await asyncio.start_server(lambda *streams: links.append(Link(*streams, handlers, 30)), "127.0.0.1", 0)
    links.append(link := Link(*await asyncio.open_connection(*server.sockets[0].getsockname()), {}, 30))
    yield link
    for each in (server, *links):
        each.close()


async def test_a_copy_has_the_same_digest(link, tmp_path):
    task = write_task(tmp_path / "a task", files={"environment/empty": "", "environment/é\n": os.urandom(70_000)})
    (task / "tests/test.sh").chmod(0o755)
    (task / "environment/no files").mkdir()
    (task / "environment/python").symlink_to("/usr/bin/python3")
    (task / "environment/up").symlink_to("..")
    copies = await asyncio.gather(*(FileReceiver(link).fetch(task) for _ in range(3)))
    assert len(set(copies)) == 1 and copies[0] != task and copies[0].name == task.name
    assert folder_digest(copies[0]) == folder_digest(task)


async def test_a_shared_dockerfile_and_absolute_links_still_lead_somewhere(link, tmp_path):
    task = write_task(tmp_path / "task", dockerfile=None, files={"environment/data": "mine"})
    (tmp_path / "Dockerfile").write_text("FROM shared")
    (task / "environment/Dockerfile").symlink_to("../../Dockerfile")
    (task / "tests/data").symlink_to(task / "environment/data")
    copy = await FileReceiver(link).fetch(task)
    assert (copy / "environment/Dockerfile").read_text() == "FROM shared"
    assert (copy / "tests/data").resolve() == copy.resolve() / "environment/data"


async def test_a_file_that_changes_or_a_lost_link_leaves_no_copy(link, tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    task = write_task(tmp_path / "task")
    await link.call("list_files", task)
    (task / "instruction.md").write_text("Something else, by now.")
    with pytest.raises(SeatrialError, match=r"instruction\.md was changed"):
        await FileReceiver(link).fetch(task)
    link.close()
    with pytest.raises(LinkLostError):
        await FileReceiver(link).fetch(task)
    assert not list(tmp_path.glob("cache/received/*/"))


def test_a_trial_comes_back_without_links_pipes_or_its_largest_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PACKED_BYTES", 100)
    (tmp_path / "secret").write_text("of the worker")
    trial = tmp_path / "trial"
    (trial / "agent").mkdir(parents=True)
    (trial / "agent/huge").write_bytes(bytes(101))
    (trial / "agent/log").write_text("kept")
    (trial / "agent/link").symlink_to(tmp_path / "secret")
    (trial / "folder").symlink_to(tmp_path)
    os.mkfifo(trial / "pipe")
    unpack_folder(pack_folder(trial), tmp_path / "back")
    assert {path.name for path in (tmp_path / "back").rglob("*")} == {"agent", "log", "left_out.txt"}
    assert "agent/huge" in (tmp_path / "back/left_out.txt").read_text()


def test_nothing_is_unpacked_outside_the_folder(tmp_path):
    for name in ("../out", str(tmp_path / "out")):
        with pytest.raises(SeatrialError, match="leads out"):
            unpack_folder([(".", None), (name, b"")], tmp_path / "back")
    assert not (tmp_path / "out").exists()
