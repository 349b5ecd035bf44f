"""Runs, rollouts and checks on a scheduler's workers, which share no cache with the driver or with each other."""

import asyncio
import json
import logging
import os
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import psutil
import pytest

from seatrial.base.errors import SeatrialError, SetupError, TransientError
from seatrial.checks.dispatch import run_agent_check, run_audit
from seatrial.cluster.certificates import Certificates
from seatrial.data.localization.prepared import prepared_task
from seatrial.driver.endpoint_backend import EndpointBackend
from seatrial.gateway.chat import Chat
from seatrial.gateway.endpoints.connecting import EndpointChoice, connect
from seatrial.gateway.endpoints.model import EndpointModel, plain_tokenizer
from seatrial.gateway.replies import ReplyParser
from seatrial.rollout.pool import RolloutPool
from seatrial.runs.folder import RunFolder
from seatrial.runs.store import RunStore
from seatrial.trainer.config import ModelConfig
from tests.standins.endpoint import QUICK, serving_endpoint
from tests.support.arctic import write_arctic_task
from tests.support.cluster import UsersCluster
from tests.support.manual import commands
from tests.support.processes import descendants, eventually, gone, until
from tests.support.runs import ROOT
from tests.support.scripted import in_order, make_config, roll_out, rollouts, scripted_model, scripted_runtime
from tests.support.simulated import SIMULATED, weights_in
from tests.support.snowflake import account, text_below  # noqa: F401
from tests.support.startup.fork_server import FORKED_COMMAND
from tests.support.tasks import write_task

pytestmark = pytest.mark.slow

SOLVE = ("echo looking", "touch /app/done", "exit")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with UsersCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def only(cluster):
    """Leaves just the named workers running."""

    def only(*names):
        for name in set(cluster.processes) - {"scheduler", *names}:
            assert cluster.stop(name) == 0
        for name in names:
            cluster.start_worker(name)

    return only


class Gate:
    """A script that holds back each rollout's turn number `turn` until `opened` is set."""

    def __init__(self, turn):
        self.turn = turn
        self.waiting = 0
        self.opened = asyncio.Event()

    async def __call__(self, prompt, request):
        if prompt.count("<|im_start|>assistant") == self.turn:
            self.waiting += 1
            await self.opened.wait()
        return in_order(*SOLVE)(prompt, request)


@asynccontextmanager
async def collecting(folder, task, model, count, **sections):
    """Yields the asyncio task that collects one group."""
    async with scripted_runtime(folder, model, **sections) as pool:
        group = asyncio.create_task(pool.collect([rollouts(task, count)], "test"))
        try:
            yield group
        finally:
            group.cancel()


def sandboxes_of(process):
    return descendants(process, "bwrap")


async def test_without_a_worker_the_run_waits_and_then_says_what_to_start(cluster, only, tmp_path, caplog):
    only()
    config = make_config(tmp_path / "run", rollout=cluster.settings)
    config = config.model_copy(update={"run": config.run.model_copy(update={"wait_for_workers_minutes": 0.02})})
    model = scripted_model(in_order(*SOLVE))
    store = RunStore(config)
    pool = await RolloutPool.start(config, store, model, model.sampler)
    try:
        with pytest.raises(SeatrialError, match=f"Start one with: seatrial worker {cluster.address}"):
            await pool.collect([rollouts(write_task(tmp_path / "task"))], "test")
    finally:
        await pool.stop()
        store.close("failed")
    assert "Waiting up to 0.02 minutes" in caplog.text
    assert not list(store.path.glob("episodes/*"))


async def test_a_worker_of_another_version_is_refused_by_name(cluster, only, tmp_path, caplog):
    only()
    older = tmp_path / "older/seatrial-0.0.9.dist-info"
    older.mkdir(parents=True)
    (older / "METADATA").write_text("Metadata-Version: 2.1\nName: seatrial\nVersion: 0.0.9\n")
    cluster.start_worker("old", PYTHONPATH=f"{older.parent}{os.pathsep}{os.environ['PYTHONPATH']}")
    task = write_task(tmp_path / "task")
    model = scripted_model(in_order(*SOLVE))
    with pytest.raises(SetupError, match=r"The worker old is refused: it has Seatrial 0\.0\.9\+\w+, and the driver"):
        await roll_out(tmp_path / "run", task, model, rollout=cluster.settings)
    assert "The worker old is refused" in cluster.log("old")

    cluster.start_worker("a")
    group = await roll_out(tmp_path / "run", task, model, 3, rollout=cluster.settings)
    assert [(episode.attempt, episode.outcome.reward) for episode in group] == [(1, 1.0)] * 3


async def test_files_travel_once_and_trials_come_back(cluster, only, tmp_path):
    only("a")
    shared = os.urandom(3 << 20)
    dockerfile = "FROM debian:12\nWORKDIR /app\nCOPY data /app/data\n"
    tasks = [
        write_task(tmp_path / name, instruction=name, dockerfile=dockerfile, files={"environment/data": shared})
        for name in ("one", "two")
    ]
    model = scripted_model(in_order("wc -c data; echo said-$((6*7)) > /logs/agent/note", *SOLVE))
    sent = []
    for run in ("first", "second"):
        async with scripted_runtime(tmp_path / run, model, rollout=cluster.settings) as pool:
            groups = await pool.collect([rollouts(task, 2) for task in tasks], "test")
            sent.append(pool._runner.cluster.files.sent_bytes)
        assert [episode.outcome.reward for group in groups for episode in group] == [1.0] * 4
    assert len(shared) < sent[0] < len(shared) + 10_000 and sent[1] == 0
    assert f"{len(shared)} data" in model.chat.decode(groups[0][0].turns[-1].prompt)
    trial = tmp_path / "second/trials/one-m0-a1"
    assert (trial / "agent/note").read_text() == "said-42\n"
    assert json.loads((trial / "config.json").read_text())["task"]["path"].startswith(str(cluster.cache("a")))
    assert not list(cluster.cache("a").glob("workers/*")), "a worker keeps nothing of a run that has ended"


async def test_a_worker_needs_no_clone_for_an_arctic_task(cluster, only, tmp_path):
    only("a")
    write_arctic_task(tmp_path / "task", tmp_path / "repos")
    data = {"train": str(tmp_path / "task"), "repos": tmp_path / "repos"}
    prepared_task(tmp_path / "task", make_config(tmp_path / "run", data=data))
    shutil.rmtree(tmp_path / "repos")
    model = scripted_model(in_order("submit geo/shapes.py Box.height", "exit"))
    (episode,) = await roll_out(tmp_path / "run", tmp_path / "task", model, data=data, rollout=cluster.settings)
    assert episode.outcome.reward == 3


async def test_an_endpoints_key_is_stored_nowhere_and_its_outage_spends_no_attempt(
    cluster, only, tmp_path, monkeypatch
):
    only("a")
    key = "sk-kept-from-everyone-0123456789"
    monkeypatch.setenv("SEATRIAL_ENDPOINT_KEY", key)
    with serving_endpoint(lambda body: SOLVE[len(body["messages"]) // 2], key=key) as server:
        endpoint = await connect(EndpointChoice(server.url, "served"), QUICK)
        chat = Chat(ModelConfig(name="served"), plain_tokenizer(endpoint))
        model = EndpointModel(chat, ReplyParser(chat), EndpointBackend(endpoint), 9000, endpoint)
        group = rollouts(write_task(tmp_path / "task"))
        async with scripted_runtime(tmp_path / "run", model, rollout=cluster.settings) as pool:
            server.is_down = True
            with pytest.raises(TransientError):
                await pool.collect([group], "test")
            server.is_down = False
            await model.sampler.start()
            ((episode,),) = await pool.collect([group], "test")
            assert key not in text_below(tmp_path / "run")
            assert key not in text_below(cluster.cache("a") / "workers") + cluster.log("a")
    assert (episode.attempt, episode.outcome.reward) == (1, 1)


AGENT = """
from seatrial.agents.shell import ShellAgent
from my_words import GREETING

class Greeter(ShellAgent):
    async def run(self, instruction, environment, context):
        await super().run(f"{GREETING} {instruction}", environment, context)
"""


async def test_the_users_own_agent_travels_and_may_change_between_runs(cluster, only, tmp_path, monkeypatch):
    only("a")
    task = write_task(tmp_path / "task")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/my_greeter.py").write_text(AGENT)
    monkeypatch.syspath_prepend(tmp_path / "project")
    for greeting in ("Hello", "Good evening"):
        (tmp_path / "project/my_words.py").write_text(f"GREETING = {greeting!r}")
        model = scripted_model(in_order("exit"))
        sections = {"rollout": cluster.settings, "agent": {"name": "my_greeter:Greeter"}}
        (episode,) = await roll_out(tmp_path / greeting, task, model, **sections)
        assert f"{greeting} Make the file done." in model.chat.decode(episode.turns[0].prompt)
    del sys.modules["my_greeter"], sys.modules["my_words"]


async def test_checks_run_on_a_worker_and_point_into_the_run_folder(cluster, only, tmp_path):
    only("a")
    broken = write_task(tmp_path / "broken", solution="echo no-luck")
    crashing = write_task(tmp_path / "crashing", test="[ -e /app/done ] || echo 0 > /logs/verifier/reward.txt")
    async with scripted_runtime(tmp_path / "run", scripted_model(in_order(*SOLVE)), rollout=cluster.settings) as pool:
        task = rollouts(broken)[0].task
        finding = await run_audit(pool, task, "check-0", tries_cheats=False)
        assert await run_agent_check(pool, task, "check-0", None) is None
        ((episode,),) = await pool.collect([rollouts(crashing)], "test")
    assert finding.verdict == "unsolvable" and finding.trial.folder == tmp_path / "run/trials/check-0-oracle"
    assert "no-luck" in finding.trial.output("agent/oracle.txt")
    assert episode.outcome.reward == 0 and episode.outcome.broke_verifier, "the verifier was tried without the policy"


async def test_two_runs_share_a_worker_and_a_stopped_one_leaves_no_sandbox(cluster, only, tmp_path):
    only("a")
    task = write_task(tmp_path / "task")
    gate = Gate(turn=2)
    async with collecting(tmp_path / "stopped", task, scripted_model(gate), 2, rollout=cluster.settings):
        await until(lambda: gate.waiting == 2)
        sandboxes = sandboxes_of(cluster.process("a"))
        (other,) = await roll_out(tmp_path / "other", task, scripted_model(in_order(*SOLVE)), rollout=cluster.settings)
    assert other.outcome.reward == 1
    assert sandboxes and gone(sandboxes)
    assert not list(tmp_path.glob("stopped/episodes/*")) and len(list(tmp_path.glob("stopped/turns/*"))) == 2


async def test_only_tls_with_the_certificate_is_served_and_no_sandbox_gets_near(cluster, only, tmp_path):
    only("a")
    gate = Gate(turn=2)
    look = f"cat {cluster.certificates}/key.pem; curl -sS -m 5 --noproxy '' http://127.0.0.1:{cluster.port}"
    model = scripted_model(lambda prompt, request: look if "curl" not in prompt else gate(prompt, request))
    sections = {"rollout": cluster.settings, "sandbox": {"network": ["agent"]}}
    ours = listening_ports(psutil.Process())
    async with collecting(tmp_path / "run", write_task(tmp_path / "task"), model, 1, **sections):
        await until(lambda: gate.waiting)
        (drivers,) = listening_ports(psutil.Process()) - ours
        assert listening_ports(cluster.process("scheduler")) == {cluster.port}
        workers = listening_ports(cluster.process("a"))
        strangers = Certificates.generate()
        answers = {}
        for port in (cluster.port, drivers, *workers):
            answers[port] = await asyncio.to_thread(answers_to_strangers, port, strangers)
    (gateway,) = [port for port in answers if any(answers[port])]
    assert len(workers) == 2 and gateway in workers and answers[gateway][0].startswith(b"HTTP/1.1 401")
    seen = model.chat.decode(model.sampler.requests[-1].prompt)
    assert "No such file" in seen and "is the machine that runs the sandbox" in seen
    assert "PRIVATE KEY" not in "".join(path.read_text() for path in (tmp_path / "run").rglob("*.json"))


def listening_ports(process):
    found = [each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    assert {address.ip for address in found} <= {"127.0.0.1"}
    return {address.port for address in found}


def answers_to_strangers(port, strangers):
    """What a client gets with plain HTTP, with TLS and no certificate, and with another cluster's certificate."""
    answers = []
    for context in (None, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), strangers.context(is_server=False)):
        with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
            try:
                if context:
                    context.check_hostname = False
                    context.verify_mode = ssl.CERT_NONE
                    connection = context.wrap_socket(connection)
                connection.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n")
                answer = connection.recv(100)
            except (ssl.SSLError, ConnectionError):
                answer = b""
            connection.close()
        answers.append(b"" if answer.startswith(b"\x15") else answer)  # That is TLS's alert.
    return answers


def test_the_same_seed_gives_the_same_episodes_and_weights(cluster, only, light_job, shared_server, tmp_path):
    """The local workers' run is also killed once. The driver of the scheduler's workers has no bubblewrap."""
    only("a")
    small = ["trainer.max_training_steps=2", "rollout.tasks_per_step=2", "trainer.eval_max_tasks=1"]

    def start(name, manuals_words, **variables):
        command = [*SIMULATED, "run", light_job, *manuals_words[2:], *small, f"run.dir={tmp_path / name}"]
        env = shared_server | FORKED_COMMAND | variables
        return psutil.Popen(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL)

    def result(name):
        run = RunFolder(tmp_path / name)
        episodes = [replace(run.episode(name), seconds=0, counts={}) for name in sorted(run.episode_ids())]
        return episodes, weights_in(run.model)

    local = commands(ROOT / "docs/workers.md")[0]
    killed = start("local", local)
    assert eventually(lambda: len(descendants(killed, "--child")) == 3, 300)
    children = descendants(killed, "--child")
    killed.kill()
    killed.wait()
    assert gone(children)

    assert start("local", local).wait() == 0
    assert start("remote", cluster.manuals_command("run"), PATH=str(tmp_path)).wait() == 0
    assert start("plain", []).wait() == 0
    episodes, weights = result("plain")
    assert len(episodes) == 10 and len({episode.outcome.reward for episode in episodes}) == 2 and len(weights) == 2
    assert result("local") == result("remote") == (episodes, weights)


async def test_other_certificates_are_refused_with_advice(cluster, tmp_path):
    Certificates.generate().write(tmp_path / "others")
    settings = cluster.settings | {"certificates": tmp_path / "others"}
    with pytest.raises(SetupError, match=r"rollout\.certificates: the scheduler at .* has other certificates"):
        await roll_out(tmp_path / "run", write_task(tmp_path / "task"), scripted_model(None), rollout=settings)


async def test_a_restarted_scheduler_is_found_again(cluster, only, tmp_path):
    only("a")
    gate = Gate(turn=2)
    model = scripted_model(gate)
    async with collecting(tmp_path / "run", write_task(tmp_path / "task"), model, 1, rollout=cluster.settings) as group:
        await until(lambda: gate.waiting)
        cluster.kill("scheduler")
        await asyncio.to_thread(cluster.start_scheduler)
        await until(lambda: gate.waiting == 2)
        gate.opened.set()
        ((episode,),) = await group
    assert (episode.attempt, episode.outcome.reward, len(model.sampler.turns)) == (1, 1, 3)


async def test_a_killed_worker_costs_no_attempt_and_no_turn(cluster, only, tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    only("a")
    gate = Gate(turn=3)
    model = scripted_model(gate)
    settings = cluster.settings | {"attempts": 1}
    async with collecting(tmp_path / "run", write_task(tmp_path / "task"), model, 2, rollout=settings) as group:
        await until(lambda: gate.waiting == 2)
        children = descendants(cluster.process("a"))
        cluster.kill("a")
        await asyncio.to_thread(cluster.start_worker, "b")  # It joins in the middle of the step.
        await until(lambda: gate.waiting == 4)
        gate.opened.set()
        (episodes,) = await group
    assert [(each.attempt, each.outcome.reward, each.counts["lost_workers"]) for each in episodes] == [(1, 1, 1)] * 2
    assert len(model.sampler.turns) == sum(len(episode.turns) for episode in episodes) == 6
    assert "The worker a is gone" in caplog.text
    assert gone(children) and not list(cluster.cache("a").glob("sandboxes/*/"))


async def test_a_task_goes_to_the_worker_that_has_its_environment(cluster, only, tmp_path):
    only("a", "b")
    caches = []
    async with scripted_runtime(tmp_path / "run", scripted_model(in_order("exit")), rollout=cluster.settings) as pool:
        for rollout in rollouts(write_task(tmp_path / "task"), 4):
            await pool.collect([[rollout]], "test")
            trial = json.loads((pool.trials_dir / f"{rollout.name}-a1/config.json").read_text())
            caches.append(trial["task"]["path"])
    assert len(set(caches)) == 1, "by itself, Dask gives idle workers their turns"


async def test_the_driver_ends_the_snowflake_sandboxes_of_a_lost_machine(cluster, only, account, tmp_path):  # noqa: F811
    only()
    cluster.start_worker("remote")
    gate = Gate(turn=2)
    sections = {"rollout": cluster.settings, "sandbox": {"type": "snowflake"}}
    async with collecting(tmp_path / "run", write_task(tmp_path / "task"), scripted_model(gate), 1, **sections):
        await until(lambda: gate.waiting)
        assert len(account.live) == 1
        for watchdog in descendants(cluster.process("remote"), "watchdog"):
            watchdog.kill()
        cluster.kill("remote")
        await until(lambda: not account.live and not list(tmp_path.glob("run/leases/*")))
