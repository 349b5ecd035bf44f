"""The recipe for Kubernetes: its schemas, its commands, and who may connect to whom."""

import copy
import re
from itertools import product

import pytest
import typer
import yaml
from kubernetes_validate import ValidationError, validate
from typer.testing import CliRunner

from seatrial.cli.app import app
from seatrial.config import Config
from seatrial.config.files import parse_yaml
from seatrial.config.keys import assign, may_change_on_resume
from tests.support.manual import commands
from tests.support.runs import ROOT

RECIPE = ROOT / "deployments/kubernetes"
OLDEST = "1.33"
"""The first release in which a pod has its own user namespace and an unmasked /proc without a feature gate."""


def read(*names):
    return [each for name in names for each in yaml.load_all((RECIPE / name).read_text(), yaml.CSafeLoader)]


SETUP = read("setup.yaml")
RUN = read(*read("kustomization.yaml")[0]["resources"])
WORKLOADS = {each["metadata"]["name"]: each["spec"] for each in RUN if each["kind"] != "Service"}


def pod(name):
    return WORKLOADS[name]["template"]["spec"]


def command(name):
    return [word.replace("$(POD_IP)", "127.0.0.1") for word in pod(name)["containers"][0]["command"]]


def test_each_object_fits_the_published_schema():
    for each in [*SETUP, *RUN, *read("internet.yaml")]:
        validate(each, OLDEST, strict=True)
    misspelt = copy.deepcopy(RUN[-1])
    misspelt["spec"]["template"]["spec"]["hostUser"] = False
    with pytest.raises(ValidationError):
        validate(misspelt, OLDEST, strict=True)


def test_the_commands_parse_and_agree_with_each_other():
    verbs = typer.main.get_command(app).commands
    parsed = {}
    for name in ("scheduler", "worker", "driver"):
        _, verb, *arguments = command(name)
        parsed[name] = verbs[verb].make_context(verb, arguments).params
    values = {"model": {"name": "a"}, "data": {"train": "b"}}
    for override in parsed["driver"]["overrides"]:
        key, _, text = override.partition("=")
        assert may_change_on_resume(key), "a new pod has another address, and must resume the run"
        assign(values, key, parse_yaml(text))
    config = Config.model_validate(values)

    assert config.rollout.workers == parsed["worker"]["address"] == f"tls://scheduler:{parsed['scheduler']['port']}"
    assert config.rollout.concurrency == WORKLOADS["worker"]["replicas"] * parsed["worker"]["slots"]
    servers = [f"vllm-{number}.vllm" for number in range(WORKLOADS["vllm"]["replicas"])]
    assert list(config.trainer.vllm.urls) == [f"http://{name}:8000" for name in servers]
    assert pod("driver")["initContainers"][0]["args"] == servers
    ranks = config.trainer.ranks
    assert ranks.nodes - 1 == WORKLOADS["ranks"]["parallelism"] == WORKLOADS["ranks"]["completions"]
    assert {f"--nproc-per-node={ranks.per_node}", f"driver:{ranks.port}"} <= set(command("ranks"))
    for name in ("driver", "ranks"):
        assert pod(name)["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == ranks.per_node
    assert may_connect("worker", "driver", config.rollout.driver_port)


def test_a_worker_has_no_privilege_no_shared_disk_and_no_secret_but_the_certificates():
    for name in WORKLOADS:
        assert pod(name)["automountServiceAccountToken"] is False and pod(name)["securityContext"]["runAsNonRoot"]
        for container in pod(name)["containers"]:
            assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
            assert container["securityContext"]["allowPrivilegeEscalation"] is False
            assert not [each for each in container["env"] if "KEY" in each["name"] and "value" in each]
    certificates, scratch = pod("worker")["volumes"]
    assert certificates["secret"] == {"secretName": "certificates", "defaultMode": 0o440} and "emptyDir" in scratch
    assert "secretKeyRef" not in str(pod("worker"))


def test_the_manual_makes_the_secrets_that_the_pods_name(tmp_path, monkeypatch):
    page = ROOT / "docs/clusters.md"
    monkeypatch.chdir(tmp_path)
    for arguments in commands(page):
        assert CliRunner().invoke(app, arguments).exit_code == 0
    made = {f"secrets/{path.name}" for path in tmp_path.glob("secrets/*")}
    made |= set(re.findall(r"openssl rand .* > (\S+)", page.read_text()))
    assert made == set(re.findall(r"--from-file (secrets/\S+)", page.read_text()))
    variables = [each for name in WORKLOADS for each in pod(name)["containers"][0]["env"]]
    keys = {each["valueFrom"]["secretKeyRef"]["key"] for each in variables if "KEY" in each["name"]}
    assert keys and {f"secrets/{key}" for key in keys} <= made


def labels(name):
    """A pod that is not of the recipe has none."""
    if name not in WORKLOADS:
        return {}
    return WORKLOADS[name]["template"]["metadata"]["labels"]


def selects(selector, name):
    return selector.get("matchLabels", {}).items() <= labels(name).items()


def allows(name, direction, peer, port):
    """Applies Kubernetes' rules to two pods of one namespace."""
    policies = [each["spec"] for each in SETUP if each["kind"] == "NetworkPolicy"]
    policies = [each for each in policies if selects(each["podSelector"], name) and direction in each["policyTypes"]]
    if not policies:
        return True
    for rule in [rule for each in policies for rule in each.get(direction.lower(), [])]:
        peers = rule["from" if direction == "Ingress" else "to"]
        has_peer = any(selects(each["podSelector"], peer) for each in peers if "podSelector" in each)
        if has_peer and port in [each["port"] for each in rule.get("ports", [{"port": port}])]:
            return True
    return False


def may_connect(source, target, port):
    return allows(source, "Egress", target, port) and allows(target, "Ingress", source, port)


def test_only_the_connections_that_a_run_needs_are_open():
    pods = [*WORKLOADS, "stranger"]
    ports = (8000, 8786, 8790, 29400, 40000)
    found = {each for each in product(pods, pods, ports) if may_connect(*each)}
    among_trainers = set(product(("driver", "ranks"), ("driver", "ranks"), ports))
    assert found == among_trainers | {
        ("worker", "scheduler", 8786),
        ("worker", "driver", 8790),
        ("driver", "scheduler", 8786),
        ("driver", "vllm", 8000),
    }
