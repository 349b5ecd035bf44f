"""Compares the ways to train on stale tokens, with the real sampler and learner on a tiny model and a tiny task.

python benchmarks/staleness.py [--json] [--seeds 8] [--steps 80] [--staleness 1 4] [--learning-rate 0.002]

The model is given two symbols, and earns 0.25 for each of four that it repeats in the right order. A run takes seconds,
so each method can be tried with many seeds.
"""

import argparse
import json
import random
import statistics
from collections import deque
from contextlib import closing
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from seatrial.trainer.algorithms.advantages import Group
from seatrial.trainer.config import TrainerConfig
from seatrial.trainer.learning.learner import Learner
from seatrial.trainer.model.policy import Policy
from seatrial.trainer.protocols import Batch, Example, SampleRequest
from seatrial.trainer.sampling.sampler import BuiltinSampler
from seatrial.trainer.selftest.tiny_models import tiny_config
from seatrial.trainer.specs import ModelSpec

METHODS = {
    "truncate": {"stale_correction": "truncate"},
    "mask": {"stale_correction": "mask"},
    "none": {"stale_correction": "none"},
    "dppo": {"algorithm": "dppo"},
    "cispo": {"algorithm": "cispo"},
}
SYMBOLS = 4
TASKS_PER_STEP = 4
GROUP_SIZE = 8


def roll_out(sampler: BuiltinSampler, config: TrainerConfig, rng: random.Random) -> tuple[Batch, float]:
    """Returns one step's batch, and its mean reward."""
    estimator = config.loss.advantage_estimator()
    prompts = [(rng.randrange(SYMBOLS), rng.randrange(SYMBOLS)) for _ in range(TASKS_PER_STEP)]
    groups = []
    for prompt in prompts:
        requests = [SampleRequest(prompt, 4, 1.0, rng.getrandbits(32)) for _ in range(GROUP_SIZE)]
        groups.append([sampler.submit(request) for request in requests])
    examples = []
    all_rewards = []
    for prompt, futures in zip(prompts, groups, strict=True):
        turns = [future.result() for future in futures]
        rewards = [statistics.fmean(map(int.__eq__, turn.sampled, prompt * 2)) for turn in turns]
        advantages = estimator(Group(tuple(rewards), (4,) * GROUP_SIZE, ("finished",) * GROUP_SIZE))
        examples += [Example((turn,), advantage) for turn, advantage in zip(turns, advantages, strict=True)]
        all_rewards += rewards
    return Batch(tuple(examples), config.learning_rate, temperature=1.0), statistics.fmean(all_rewards)


def train(config: TrainerConfig, seed: int) -> dict[str, float]:
    """Returns the mean reward of a whole run, which is the area under its curve, and the mean gap of stale tokens."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config("llama", vocab_size=SYMBOLS, initializer_range=0.05))
    spec = config.to_spec()
    learner = Learner(Policy.from_model(model, ModelSpec("tiny"), spec), spec)
    rng = random.Random(seed)
    waiting: deque[Batch] = deque()
    rewards = []
    gaps = []
    with closing(BuiltinSampler(learner.policy, str, cache_tokens=1024)) as sampler:
        for _ in range(config.max_training_steps):
            while len(waiting) <= config.max_staleness:
                batch, reward = roll_out(sampler, config, rng)
                waiting.append(batch)
            rewards.append(reward)
            gaps.append(learner.update(waiting.popleft()).get("stale_logprob_gap", 0.0))
            sampler.sync(learner.policy, learner.version)
    return {"reward": statistics.fmean(rewards), "gap": statistics.fmean(gaps)}


def try_method(method: str, staleness: int, arguments: argparse.Namespace) -> list[dict[str, float]]:
    config = TrainerConfig.model_validate(
        {
            "device": "cpu",
            "learning_rate": arguments.learning_rate,
            "max_training_steps": arguments.steps,
            "max_staleness": staleness,
            "max_logprob_gap": None,
            "loss": METHODS[method],
        }
    )
    return [train(config, seed) for seed in range(arguments.seeds)]


def summary(runs: list[dict[str, float]], baseline: list[dict[str, float]]) -> dict[str, float]:
    """The runs' means, and their difference from the baseline's runs of the same seeds."""
    differences = [run["reward"] - other["reward"] for run, other in zip(runs, baseline, strict=True)]
    return {
        "reward": statistics.fmean(run["reward"] for run in runs),
        "gap": statistics.fmean(run["gap"] for run in runs),
        "difference": statistics.fmean(differences),
        "standard_error": statistics.stdev(differences) / len(differences) ** 0.5,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8, help="how many seeds each method gets, at least 2")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--learning-rate", type=float, default=0.002)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    on_policy = statistics.fmean(run["reward"] for run in try_method("truncate", 0, arguments))
    result: dict[str, Any] = {"on_policy": on_policy, "ratios": {}}
    for staleness in arguments.staleness:
        runs = {method: try_method(method, staleness, arguments) for method in METHODS}
        for method in METHODS:
            key = f"{method}_at_{staleness}"
            result[key] = summary(runs[method], baseline=runs["truncate"])
            result["ratios"][key] = result[key]["reward"] / on_policy
    print(json.dumps(result, indent=None if arguments.json else 1))


if __name__ == "__main__":
    main()
