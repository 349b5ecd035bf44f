"""Checks the tree against plain rows on the user's own model and device, before anything trains on it."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from seatrial.trainer.attention import attend
from seatrial.trainer.layout import Layout
from seatrial.trainer.protocols import Turn, count_sampled
from seatrial.trainer.skeleton import head_width
from seatrial.trainer.tree import Pack, pack_turns

# Rounding moves a 135M model by 3e-6 and 0.04. A token that sees a wrong branch moves by about 1.
_MEAN_LOGPROB_GAP = {torch.float32: 0.005, torch.bfloat16: 0.25}
_KERNEL_ERROR = {torch.float32: 0.005, torch.bfloat16: 0.05}


class InexactError(Exception):
    pass


def probe_logprobs(score: Callable[[Pack], Tensor], vocabulary: int, *, branching: bool) -> Tensor:
    turns = _probe(vocabulary, trunk=6)
    logprob_N = torch.empty(count_sampled(turns))
    with torch.no_grad():
        for pack in pack_turns(turns, budget=1000, branching=branching):
            logprob_N[pack.terms] = score(pack).cpu()
    return logprob_N


def check_logprobs(gap: float, dtype: torch.dtype) -> None:
    if not gap <= _MEAN_LOGPROB_GAP[dtype]:
        raise InexactError(f"its log-probabilities differ from those of plain rows by {gap:.2g} on average")


def check_kernel(config: Any, device: torch.device, dtype: torch.dtype) -> None:
    """The attention kernel's output and gradients, with the model's head sizes, against a dense mask's."""
    (pack,) = pack_turns(_probe(1000, trunk=270), budget=1000)
    width = head_width(config)
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    generator = torch.Generator().manual_seed(0)
    *inputs, grad = (
        torch.randn(len(pack.tokens), count, width, generator=generator).to(device, dtype)
        for count in (*heads, heads[0])
    )
    for window in {None, 7 if getattr(config, "sliding_window", None) else None}:
        ours = [each.clone().requires_grad_() for each in inputs]
        plain = [each.float().clone().requires_grad_() for each in inputs]
        blocks = Layout(pack.spans, device).blocks(inputs[0], window)
        output = attend(ours[0], ours[1], ours[2], blocks, 1 / math.sqrt(width))
        query, key, value = (each.transpose(0, 1)[None] for each in plain)
        mask = _dense_mask(pack, window).to(device)
        right = scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)[0].transpose(0, 1)
        found = (output, *torch.autograd.grad(output, ours, grad))
        for got, wanted in zip(found, (right, *torch.autograd.grad(right, plain, grad.float())), strict=True):
            if not (error := ((got - wanted).norm() / wanted.norm()).item()) <= _KERNEL_ERROR[dtype]:
                raise InexactError(f"its attention kernel is off by {error:.0%}")


def _probe(vocabulary: int, trunk: int) -> list[Turn]:
    """A fork in the middle of a turn, and a fork of that fork."""
    rng = random.Random(0)
    stem, first, second, third = (tuple(rng.choices(range(vocabulary), k=length)) for length in (trunk, 8, 8, 8))
    prompts = (stem, stem + first[:2], stem + first[:2] + second[:1])
    return [
        Turn(prompt, sampled, None, "stop", 0) for prompt, sampled in zip(prompts, (first, second, third), strict=True)
    ]


def _dense_mask(pack: Pack, window: int | None) -> Tensor:
    mask_TT = torch.zeros(len(pack.tokens), len(pack.tokens), dtype=torch.bool)
    for span in pack.spans:
        path = torch.tensor(span.path)
        for end in range(len(path) - span.length + 1, len(path) + 1):
            mask_TT[path[end - 1], path[max(0, end - (window or end)) : end]] = True
    return mask_TT
