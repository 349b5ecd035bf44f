"""Batches for the trainer, and a plain loss to hold it to. That loss shares no code with the trainer's."""

import random

import torch
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from seatrial.trainer.config import TrainerConfig
from seatrial.trainer.learning.learner import Learner
from seatrial.trainer.model.policy import Policy
from seatrial.trainer.protocols import Batch, Example
from seatrial.trainer.specs import ModelSpec
from seatrial.trainer.turns import Turn


def turn(prompt, sampled, logprobs=None, version=0):
    return Turn(tuple(prompt), tuple(sampled), logprobs and tuple(logprobs), "stop", version)


def batch(examples, temperature=1.0, learning_rate=1e-2):
    return Batch(tuple(examples), learning_rate, temperature)


def learner(folder, **settings):
    config = TrainerConfig(**{"device": "cpu", **settings}).to_spec()
    return Learner(Policy.load(ModelSpec(folder), config), config)


@st.composite
def forests(draw):
    """Episodes whose turns extend, cut, repeat or ignore what any turn before them saw."""
    tokens = st.lists(st.integers(0, 3), min_size=1, max_size=6)  # So few, that branches often start alike.
    seen, examples = [[]], []
    for _ in range(draw(st.integers(1, 5))):
        turns = []
        for _ in range(draw(st.integers(1, 4))):
            base = draw(st.sampled_from(seen))
            kept = base if draw(st.booleans()) else base[: draw(st.integers(0, len(base)))]
            prompt = kept if kept and draw(st.booleans()) else kept + draw(tokens)
            turns.append(turn(prompt, draw(tokens)))
            seen += [prompt, prompt + list(turns[-1].sampled)]
        examples.append(Example(tuple(turns), draw(st.sampled_from([-1.5, -0.25, 0.0, 0.5, 2.0]))))
    # One episode that nothing can cancel, so that the gradient is never zero.
    return [*examples, Example((turn([*seen[-1], 4], [5, 6]),), 1.0)]


def ladders(turns=4):
    """Two groups of two episodes. Each turn's reasoning is dropped from the history, so the tree forks at each."""
    rng = random.Random(0)
    examples = []
    for prompt in ([1, 2, 3, 4, 5, 6], [1, 2, 7, 8, 9]):
        for advantage in (1.0, -0.5):
            history, episode = list(prompt), []
            for _ in range(turns):
                reasoning, answer, output = (rng.choices(range(200), k=length) for length in (3, 2, 4))
                episode.append(turn(history, reasoning + answer))
                history = history + answer + output
            examples.append(Example(tuple(episode), advantage))
    return examples


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def plain_logprobs(model, turns, temperature=1.0):
    """A row for each turn, with full logits."""
    rows = []
    for each in turns:
        logits = model(torch.tensor([each.prompt + each.sampled])).logits[0, len(each.prompt) - 1 : -1]
        rows.append((logits / temperature).log_softmax(-1)[range(len(each.sampled)), list(each.sampled)])
    return torch.cat(rows)


def sampler_gap(model_folder, run, step):
    """How far a saved model's log-probabilities are from those that the run's sampler gave after `step`."""
    turns = [each for group in run.batch(step + 1).groups for name in group for each in run.episode(name).turns]
    sampled = torch.tensor([logprob for each in turns for logprob in each.logprobs])
    return (plain_logprobs(plain_model(model_folder), turns) - sampled).abs().max().item()


def plain_loss(model, examples, *, temperature=1.0, gspo=False, by_sequence=False, old=None, clip=(0.8, 1.2)):
    losses = []
    for example in examples:
        new = plain_logprobs(model, example.turns, temperature)
        log_ratio = new - (plain_logprobs(old, example.turns, temperature) if old else new).detach()
        ratio = (log_ratio.mean().expand(len(new)) if gspo else log_ratio).exp()
        losses.append(-torch.min(ratio * example.advantage, ratio.clamp(*clip) * example.advantage))
    return torch.stack([each.mean() for each in losses]).mean() if by_sequence else torch.cat(losses).mean()


def take_gradient(model):
    parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    model.zero_grad()
    return torch.cat([part.flatten() for part in parts])


def our_gradient(trainer, examples, temperature=1.0, old=None):
    metrics = trainer.backward(trainer.terms(examples, batch(examples, temperature)), old)
    return metrics, take_gradient(trainer.policy.model)


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def relative_error(ours, right):
    return ((ours - right).norm() / right.norm()).item()
