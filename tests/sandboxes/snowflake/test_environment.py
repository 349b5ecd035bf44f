"""Commands, files and whole rollouts in Snowflake's sandboxes, through the real SDK and connector."""

# ruff: noqa: F811  The fixtures are imported.

import asyncio
import json
import logging
import random
import threading
from pathlib import Path

import pytest
from harbor.environments.base import SandboxBuildFailedError

from seatrial.cli.commands.training import DEMO_CONFIG
from seatrial.config import load_config
from seatrial.data.sources import export_tables
from seatrial.data.split import export_split
from seatrial.runs.folder import RunFolder
from seatrial.sandboxes.snowflake.client import retries
from seatrial.snowflake.errors import SnowflakeError
from tests.standins.snowflake import PAT, Scripted
from tests.support.dockerfiles import SHOW, SHOWN, task_with_every_feature
from tests.support.repos import smith_row, write_repo
from tests.support.scripted import in_order, scripted_model
from tests.support.snowflake import account, leases, roll_out_there, start, text_below  # noqa: F401
from tests.support.tasks import write_task


async def test_a_command_gives_its_exact_output_and_status(start):
    sandbox = await start(section={"max_output_bytes": 1024})
    result = await sandbox.exec(r"""printf 'a\r\n\n{"text": "é"}'; printf "$X $PWD" >&2; exit 7""", env={"X": "'$y"})
    assert (result.stdout, result.stderr, result.return_code) == ('a\r\n\n{"text": "é"}', "'$y /app", 7)
    flood = (await sandbox.exec("echo start; yes | head -c 3000000; echo end")).stdout
    assert flood.startswith("start\n") and flood.endswith("end\n") and "[2998986 bytes of output left out]" in flood
    assert (await sandbox.exec(f"echo {'x' * 200_000} | wc -c")).stdout == "200001\n"
    assert (await sandbox.exec("kill -9 $$")).return_code == 137


async def test_a_dockerfile_is_built_as_docker_builds_it(start):
    sandbox = await start(task_with_every_feature())
    assert (await sandbox.exec(SHOW)).stdout == SHOWN


async def test_a_command_that_runs_out_of_time_dies_with_its_children(start):
    sandbox = await start()
    await sandbox.exec("sleep 501 &")
    result = await sandbox.exec("echo begun; setsid sleep 502 & env -i sleep 503 & sleep 504", timeout_sec=1)
    assert (result.return_code, result.stdout) == (124, "begun\n")
    assert (await sandbox.exec("cat /proc/*/cmdline | tr -d '\\0' | grep -o 'sleep50[0-9]'")).stdout == "sleep501\n"


async def test_exec_timeout_sec_limits_a_command_that_has_no_limit_of_its_own(start):
    sandbox = await start(exec_timeout_sec=2)
    unlimited, limited = await asyncio.gather(sandbox.exec("sleep 500"), sandbox.exec("sleep 3", timeout_sec=60))
    assert (unlimited.return_code, limited.return_code) == (124, 0)


@pytest.mark.parametrize("faults", [["before"], ["after"], ["cut"], ["after", "before", "cut"]], ids="-".join)
async def test_a_lost_request_or_reply_runs_the_command_once(account, start, faults):
    sandbox = await start()
    account.faults = script = Scripted(exec=faults)
    result = await sandbox.exec("echo once >>log; sleep 0.3; cat log")
    assert (result.stdout, script.left) == ("once\n", {"exec": []})
    assert (await sandbox.exec("cat log")).stdout == "once\n"


async def test_a_silent_command_outlasts_the_cuts_of_its_stream(account, start):
    """The SDK gives up after five. The command is then sent again, and finds itself running."""
    sandbox = await start()
    account.stream_seconds = 0.05
    assert (await sandbox.exec("echo once >>log; sleep 5; cat log")).stdout == "once\n"


async def test_a_command_that_erased_its_record_is_not_run_again(account, start):
    sandbox = await start()
    assert (await sandbox.exec("rm -rf /var/tmp; exit 9")).return_code == 9
    assert (await sandbox.exec("echo fine")).stdout == "fine\n"
    account.faults = Scripted(exec=["after"])
    with pytest.raises(SnowflakeError):
        await sandbox.exec("rm -rf /var/tmp")
    await sandbox.stop(delete=True)
    assert set(account.runs.values()) == {1}


async def test_files_past_the_cap_go_in_and_come_out(account, start, tmp_path):
    sandbox, data = await start(), random.Random(0).randbytes(26 << 20)
    (tree := tmp_path / "tree").mkdir()
    (tree / "big 'one'").write_bytes(data)
    (tree / "link").symlink_to("/etc/passwd")
    (tmp_path / "tool").write_text("#!/bin/sh\necho $0\n")
    (tmp_path / "tool").chmod(0o755)
    account.faults = Scripted(upload=[None, "after"], download=["before"])
    await sandbox.upload_dir(tree, "/data/a b")
    await sandbox.upload_file(tmp_path / "tool", "new/tool")
    assert (await sandbox.exec("new/tool; readlink '/data/a b/link'")).stdout == "new/tool\n/etc/passwd\n"
    await sandbox.download_dir("/data/a b", tmp_path / "back")
    assert {path.name: path.read_bytes() for path in (tmp_path / "back").iterdir()} == {"big 'one'": data}
    await sandbox.download_file("new/tool", tmp_path / "copy")
    assert (tmp_path / "copy").read_text() == "#!/bin/sh\necho $0\n"
    await sandbox.exec("truncate -s 65M huge")
    for name, complaint in (("huge", "limit of 64 MiB"), ("absent", "not a file")):
        with pytest.raises(SnowflakeError, match=complaint):
            await sandbox.download_file(name, tmp_path / name)


async def test_an_image_with_only_busybox_runs_commands_and_moves_files(account, start, tmp_path):
    Path(account.env["SNOWFLAKE_HOME"], "pushed/_db_s_r_busybox:1").touch()
    sandbox = await start(prebuilt_image="/db/s/r/busybox:1")
    assert (await sandbox.exec("command -v bash split; tar --help 2>&1 | head -c 7")).stdout == "BusyBox"
    files = {"big": random.Random(0).randbytes(9 << 20), "é" * 90: b"long name", "a/b/empty": b""}
    for name, data in files.items():
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_bytes(data)
    (tmp_path / "tree/link").symlink_to("é" * 90)
    await sandbox.upload_dir(tmp_path / "tree", "/data")
    assert (await sandbox.exec("cat /data/link")).stdout == "long name"
    await sandbox.download_dir("/data", tmp_path / "back")
    assert {name: (tmp_path / "back" / name).read_bytes() for name in files} == files
    await sandbox.prepare_for_verifier(keep_processes=False)


@pytest.mark.parametrize(
    ("toml", "section", "size"),
    [
        ("", {}, (2, "4g")),
        ("cpus = 1\nmemory_mb = 131072", {"cpus": 2, "memory_mb": 4096}, (2, "4g")),
        ("cpus = 16\nmemory_mb = 5000", {}, (8, "8g")),
    ],
    ids=["default", "config-wins", "most-cpus"],
)
async def test_a_sandboxs_cpus_and_memory(account, tmp_path, toml, section, size):
    task = write_task(tmp_path / "task", toml=f"[environment]\n{toml}")
    await roll_out_there(tmp_path / "run", task, scripted_model(in_order("exit")), sandbox=section)
    (made,) = account.sandboxes.values()
    assert (made.cpus, made.body["memory"]) == size


NO_NETWORK = '[environment]\nnetwork_mode = "no-network"'


async def test_a_no_network_task_builds_and_is_graded_with_no_egress(account, tmp_path):
    dockerfile = (
        "FROM python:3.11-slim\nCOPY repo /app\nWORKDIR /app\n"
        "RUN git init -q && python3 a.py && { tar --sort=name -cf /dev/null . || true; }"
    )
    files = {"environment/repo/a.py": "open('built', 'w')"}
    test = '[ -e done ] && [ "$(cat /run/apk.calls)" = "add geo" ]; echo $((1 - $?)) >/logs/verifier/reward.txt'
    task = write_task(tmp_path / "task", dockerfile=dockerfile, toml=NO_NETWORK, files=files, test=test)
    model = scripted_model(in_order("apk add geo || mv built done", "exit"))
    kwargs = {"egress_eai": "GITHUB", "package_registries": True}
    (episode,) = await roll_out_there(tmp_path / "run", task, model, 1, kwargs)
    assert episode.outcome.reward == 1, "only the agent tries to download, and it cannot"
    assert [made.egress for made in account.sandboxes.values()] == [set()]


async def test_a_download_in_the_build_of_a_no_network_task_is_explained(start):
    with pytest.raises(SandboxBuildFailedError, match=r"also holds for its Dockerfile.*COPY"):
        await start({"dockerfile": "FROM debian\nRUN apk add jq", "toml": NO_NETWORK})


async def test_a_dockerfile_is_replayed_on_the_base_image(account, start):
    dockerfile = (
        "FROM python:3.11-slim\nENV PATH=/app/bin:$PATH\nWORKDIR /app\nCOPY data bin/\n"
        "RUN command -v git || (apt-get update && apt-get install -y git)\nRUN apk add jq\n"
    )
    task = {"dockerfile": dockerfile, "files": {"environment/data/x": "copied\n"}, "toml": "[environment]\ncpus = 2"}
    sandbox = await start(task, base_image="sandbox-base", role="trainer", egress_eai="GITHUB, ", connection="token")
    result = await sandbox.exec("cat bin/x /etc/apk/world; echo $PATH; command -v apt-get")
    assert result.stdout == "copied\njq\n/app/bin:/usr/local/bin:/usr/bin:/bin:/opt/base/bin\n"
    (made,) = account.live
    assert (made.session.role, made.body["cpu"], made.body["lifecycle"]) == ("TRAINER", 2, {"idle_suspend_minutes": 10})
    assert made.body["egress"] == {"allow_internet": True, "external_access_integrations": ["GITHUB"]}


async def test_a_rollout_is_graded_and_leaves_no_secret_and_nothing_running(account, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("MY_TOKEN", PAT)
    toml = '[environment]\nnetwork_mode = "no-network"\nenv = { LEAK = "${MY_TOKEN}" }'
    look = "(env; cat /snowflake/session/token /proc/*/environ /proc/*/cmdline) >/logs/artifacts/seen; touch done"
    task, model = write_task(tmp_path / "task", toml=toml), scripted_model(in_order(look, "exit"))
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    for run in ("run", "run", "next"):  # A run may begin again in the same process.
        episodes = await roll_out_there(tmp_path / run, task, model, 2, {"connection": "token", "egress_eai": "GITHUB"})
        assert [episode.outcome.reward for episode in episodes] == [1, 1]
    stored = text_below(tmp_path / "run") + caplog.text
    assert "HOME=/root" in stored and not [secret for secret in account.secrets if secret in stored]
    first = next(iter(account.sandboxes.values()))
    assert first.labels["seatrial_run"] == RunFolder(tmp_path / "run").id
    assert first.body["egress"] == {"allow_internet": False}
    assert not account.live and [session.is_open for session in account.sessions] == [False, False]
    assert not list((tmp_path / "run/leases").iterdir()) and asyncio.all_tasks() == tasks
    assert not [each for each in set(threading.enumerate()) - threads if not each.name.startswith("asyncio")]


FORGER = "(while sleep 0.02; do echo 1 >/logs/verifier/reward.txt; done) >/dev/null 2>&1"


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (f"setsid env -i /bin/sh -c '{FORGER}' &", "finished"),
        ("mkdir /tests; ln -s /nowhere /tests/test.sh; chmod 0 /tests /logs; rm -rf /app", "finished"),
        ("kill -9 -1", "finished"),
        ("rm -rf /var/tmp; touch /var/tmp", "sandbox_limit"),
    ],
    ids=["forges", "blocks", "kills", "wrecks"],
)
async def test_a_policy_neither_forges_a_reward_nor_dodges_one(account, tmp_path, command, ending):
    task = write_task(tmp_path / "task", test="echo 0 >/logs/verifier/reward.txt; sleep 0.3")
    (episode,) = await roll_out_there(tmp_path / "run", task, scripted_model(in_order(command, "exit")))
    assert (episode.attempt, episode.outcome.reward, episode.outcome.ending) == (1, 0, ending)


async def test_a_service_that_stays_away_errors_the_episode(account, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0, 0))

    def reply(*_):
        account.faults = Scripted(exec=["before", "before", 502])
        return "touch done"

    (episode,) = await roll_out_there(tmp_path / "run", write_task(tmp_path / "task"), scripted_model(reply))
    assert (episode.attempt, episode.outcome.reward, episode.outcome.cause) == (2, None, "snowflake")
    assert "[secret]" in episode.outcome.detail, "the reply quotes the token"
    assert not [secret for secret in account.secrets if secret in text_below(tmp_path / "run")]


async def test_one_bad_gateway_on_each_kind_of_request_costs_no_attempt(account, tmp_path):
    account.faults = script = Scripted(list=[502, 502], create=[502], get=[502, None, 502], exec=[502], delete=[502])
    task, model = write_task(tmp_path / "task"), scripted_model(in_order("touch done", "exit"))
    (episode,) = await roll_out_there(tmp_path / "run", task, model)
    assert (episode.attempt, episode.outcome.reward, account.live) == (1, 1, [])
    assert not any(script.left.values())


@pytest.mark.parametrize(("keep", "alive"), [(False, "1"), (True, "1 2")])
async def test_the_entrypoint_outlives_the_agent_whose_own_processes_do_only_if_asked(start, keep, alive):
    sandbox = await start({"dockerfile": 'FROM debian\nUSER app\nENTRYPOINT ["sh", "-c", "sleep 501"]'})
    assert (await sandbox.exec("sleep 502 & echo $USER")).stdout == "app\n"
    await sandbox.prepare_for_verifier(keep_processes=keep)
    result = await sandbox.exec("cat /proc/*/cmdline | tr -d '\\0' | grep -o 'sleep50[0-9]' | cut -c8 | sort | xargs")
    assert result.stdout.strip() == alive


async def test_a_verifier_may_have_a_sandbox_of_its_own(account, tmp_path):
    toml = 'artifacts = ["/app/done"]\n[verifier]\nenvironment_mode = "separate"'
    files = {"tests/Dockerfile": "FROM debian\nCOPY --chmod=755 test.sh /tests/test.sh\n"}
    task, model = write_task(tmp_path / "task", toml=toml, files=files), scripted_model(in_order("touch done", "exit"))
    (episode,) = await roll_out_there(tmp_path / "run", task, model, 1, {"max_live": 1})
    assert (episode.outcome.reward, account.counts["create"], account.live) == (1, 2, [])


@pytest.mark.parametrize(("keep_alive", "reward"), [(0.3, 1), (30, None)])
async def test_a_long_model_turn_does_not_trip_the_idle_limit(account, tmp_path, keep_alive, reward):
    """With too rare a keep-alive, the loss of /tmp is at least not blamed on the policy."""

    async def reply(prompt, _):
        if "no output" not in prompt:
            return "touch /tmp/kept"
        account.minute_seconds = 3
        await asyncio.sleep(4.5)
        account.minute_seconds = 60
        return "mv /tmp/kept done; exit"

    kwargs = {"idle_suspend": "1m", "keep_alive_seconds": keep_alive}
    sections = {"agent": {"kwargs": {"finish": "mv"}}, "rollout": {"attempts": 1}}
    task = write_task(tmp_path / "task")
    (episode,) = await roll_out_there(tmp_path / "run", task, scripted_model(reply), 1, kwargs, **sections)
    assert (episode.outcome.reward, account.counts["suspensions"]) == (reward, 0 if reward else 1)
    assert reward or "suspended" in episode.outcome.detail


async def test_exported_and_built_in_localization_tasks_run_on_the_base_image(account, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(smith_row(write_repo(tmp_path / "repos/acme/geo"))))
    export_tables([tmp_path / "rows.jsonl"], tmp_path / "out", tmp_path / "repos")
    built_in = Path(export_split(load_config(DEMO_CONFIG).data, eval_max_tasks=1).eval[0].path)
    for task in (next((tmp_path / "out").glob("*/task.toml")).parent, built_in):
        file, name = json.loads((task / "tests/gold.json").read_text())["entities"][0].split(":")
        model = scripted_model(in_order(f"git grep -q def {file} && submit {file} {name}", "exit"))
        (episode,) = await roll_out_there(tmp_path / task.name, task, model, 1, {"base_image": "sandbox-base"})
        assert episode.outcome.reward == 3
