"""The chaos benchmark, at a small size."""

import json
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.chaos import RunUnderTest, strike
from tests.support.manual import benchmark_line
from tests.support.runs import ROOT
from tests.support.shell import Shell
from tests.support.startup.fork_server import forking


@pytest.mark.slow
@pytest.mark.timeout(600)  # It starts a run four times, which takes minutes on a busy machine.
def test_faults_in_the_middle_of_episodes_lose_nothing_and_leave_nothing(tmp_path, shared_server):
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    shell = Shell(tmp_path, shared_server | forking("chaos.py"))
    faults = ["--faults", 3, "--kinds", "trainer", "disk", "SIGKILL", "--stages", "roll out", "--outage", 0]
    found = json.loads(shell.run(benchmark_line("chaos"), *faults, "--tasks", 1, "--steps", 2))
    assert found["tracebacks_printed"] == found["faults_without_victim"] == 0
    assert found["faults"].keys() == {"trainer", "disk", "SIGKILL"}
    assert found["optimizer_steps"] > 0 and found["largest_weight_difference"] <= 1e-5
    assert found["turns_per_episode"] == 10
    assert found["turns_served_again"] > 0 == found["must_be_zero"]["turns_sampled_twice"]


@pytest.mark.parametrize(("exit_code", "is_victim"), [(0, False), (1, True)])
def test_a_driver_that_ends_with_success_after_a_signal_was_no_victim(exit_code, is_victim):
    code = f"import signal as s; s.pthread_sigmask(s.SIG_BLOCK, [15]); print(); s.sigwait([15]); exit({exit_code})"
    with psutil.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        assert strike(SimpleNamespace(driver=driver, process=lambda: driver, alive=True), "SIGTERM") == is_victim


@pytest.mark.parametrize("kind", ["SIGKILL", "trainer"])
def test_a_kill_that_comes_after_the_drivers_end_had_no_victim(kind):
    with psutil.Popen(["true"], stdout=subprocess.PIPE) as driver:
        driver.wait()
        assert not strike(SimpleNamespace(driver=driver, alive=False), kind)


def test_a_turn_counts_as_sampled_twice_only_if_the_agent_has_had_it():
    events = "asked a 1, asked a 1, got a 1, asked b 1, got a 1, asked a 2, got a 2, asked a 2, got a 2"
    run = SimpleNamespace(events=lambda: [event.split() for event in events.split(", ")])
    assert RunUnderTest.repeated_turns(run) == {"asked": 1, "got": 2}
