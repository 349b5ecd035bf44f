"""Loads a user's own loss or off-policy correction, named as `module:function`, and explains its mistakes."""

import pkgutil
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seatrial.base.errors import SeatrialError, SetupError, first_line
from seatrial.trainer.algorithms import off_policy
from seatrial.trainer.algorithms.corrections import CORRECTIONS, CorrectionFunction, CorrectionInputs
from seatrial.trainer.algorithms.losses import LOSSES, LossFunction, LossInputs
from seatrial.trainer.faults import is_out_of_memory
from seatrial.trainer.specs import LossSpec

_LOSS_KEY = "trainer.loss.algorithm"


def load_custom_loss(name: str) -> LossFunction:
    """Imports the function. When it is called, an exception or a result of the wrong kind becomes a `SeatrialError`."""
    subject = f"{_LOSS_KEY}: {name}"
    return partial(_call_checked, subject, _import(subject, name), _checked_loss)


def load_custom_correction(loss: LossSpec) -> CorrectionFunction:
    """Does for the user's correction what `load_custom_loss` does for a loss."""
    subject = f"{off_policy.correction_key(loss)}: {loss.applied_correction}"
    return partial(_call_checked, subject, _import(subject, loss.applied_correction), _checked_weights)


def try_custom_functions(loss: LossSpec) -> None:
    """Runs the user's loss and correction on six made-up tokens. Raises a `SetupError` if one could not train."""
    if loss.algorithm not in LOSSES:
        _try_loss(loss)
    if loss.applied_correction not in CORRECTIONS:
        _try_correction(loss)


def _import(subject: str, name: str) -> Callable[[Any], object]:
    """`subject` begins each message of this module. It names the config key and the function."""
    try:
        function: Callable[[Any], object] = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:  # The user's module may raise anything.
        raise SetupError(
            f"{subject} cannot be imported: {type(error).__name__}: {first_line(error).rstrip('.')}. "
            "The function must be at the top level of a module in the working directory, or of an installed one."
        ) from error
    if not callable(function):
        raise SetupError(f"{subject} is not a function. Name a function that takes the tokens of a pass.")
    return function


def _try_correction(loss: LossSpec) -> None:
    function = load_custom_correction(loss)
    tokens = _trial_inputs(loss)
    inputs = CorrectionInputs(
        old_logprobs=tokens.old_logprobs,
        sampler_logprobs=tokens.logprobs.detach(),
        advantages=tokens.advantages,
        importance_cap=tokens.importance_cap,
        mask_range=loss.mask_range,
    )
    try:
        function(inputs)
    except SeatrialError as error:
        raise SetupError(str(error)) from error


def _try_loss(loss: LossSpec) -> None:
    subject = f"{_LOSS_KEY}: {loss.algorithm}"
    function = load_custom_loss(loss.algorithm)
    inputs = _trial_inputs(loss)
    try:
        loss_N = function(inputs)
    except SeatrialError as error:
        raise SetupError(str(error)) from error
    (slope_N,) = torch.autograd.grad(loss_N.sum(), inputs.logprobs)
    if not (loss_N.isfinite().all() and slope_N.isfinite().all()):
        raise SetupError(
            f"{subject} gives a loss or a gradient that is not finite on ordinary tokens. "
            "Look for a division by 0 or a logarithm of 0: advantages and log-ratios are often exactly 0."
        )
    if not slope_N.any():
        raise SetupError(_no_gradient(subject))


def _trial_inputs(loss: LossSpec) -> LossInputs:
    """Three episodes of two tokens: one on-policy, one whose tokens have become rarer, and one with no advantage."""
    old_N = torch.tensor([-0.5, -2.0, -1.0, -0.1, -3.0, -0.7])
    log_ratio_N = torch.tensor([0.0, 0.0, -0.5, -0.1, 0.3, 0.1])
    return LossInputs(
        logprobs=(old_N + log_ratio_N).requires_grad_(),
        old_logprobs=old_N,
        sampler_logprobs=old_N - 0.01,
        advantages=torch.tensor([1.0, 1.0, -1.0, -1.0, 0.0, 0.0]),
        episode_log_ratios=torch.tensor([0.0, 0.0, -0.3, -0.3, 0.2, 0.2]),
        episode_lengths=torch.full((6,), 2.0),
        ratio_range=loss.ratio_range,
        importance_cap=off_policy.importance_cap(loss),
        dual_clip_ratio=loss.dual_clip_ratio,
    )


def _call_checked(
    subject: str, function: Callable[[Any], object], check: Callable[[str, object, Any], Tensor], inputs: object
) -> Tensor:
    try:
        return check(subject, function(inputs), inputs)
    except SeatrialError:
        raise
    except Exception as error:  # The user's function may raise anything.
        if is_out_of_memory(error):
            raise  # The model's activations are the likely cause, and a smaller pass may fit.
        raise SeatrialError(
            f"{subject} raised {type(error).__name__}{_location(error)}: {first_line(error).rstrip('.')}. "
            "Fix the function, and resume the run."
        ) from error


def _checked_loss(subject: str, loss_N: object, inputs: LossInputs) -> Tensor:
    """Also differentiates the loss, so that an error in its backward pass is blamed on it and not on the trainer."""
    wanted = f"{subject} must return a tensor with one loss for each token"
    if not isinstance(loss_N, Tensor):
        raise SeatrialError(f"{wanted}, and returned a {type(loss_N).__name__}.")
    if loss_N.shape != inputs.logprobs.shape:
        raise SeatrialError(
            f"{wanted}, of shape {tuple(inputs.logprobs.shape)}, and returned the shape {tuple(loss_N.shape)}. "
            "Do not sum or average: Seatrial does that, as trainer.loss.average says."
        )
    if not loss_N.requires_grad:
        raise SeatrialError(_no_gradient(subject))
    torch.autograd.grad(loss_N.sum(), inputs.logprobs, retain_graph=True)
    return loss_N


def _checked_weights(subject: str, weight_N: object, inputs: CorrectionInputs) -> Tensor:
    """A tensor of booleans is taken as weights of 0 and 1."""
    wanted = f"{subject} must return a tensor with one weight for each token"
    if not isinstance(weight_N, Tensor):
        raise SeatrialError(f"{wanted}, and returned a {type(weight_N).__name__}.")
    shape = inputs.old_logprobs.shape
    if weight_N.shape != shape:
        raise SeatrialError(f"{wanted}, of shape {tuple(shape)}, and returned the shape {tuple(weight_N.shape)}.")
    if not (weight_N.isfinite() & (weight_N >= 0)).all():
        raise SeatrialError(
            f"{subject} gave a weight that is negative or not finite. "
            "Look for a ratio with no bound, or a division by 0: log-ratios are often exactly 0."
        )
    return weight_N.detach().to(inputs.old_logprobs)


def _no_gradient(subject: str) -> str:
    return f"{subject} gives no gradient. Compute the loss from the `logprobs` field, and do not detach it."


def _location(error: Exception) -> str:
    """The line of the user's function at which the error arose, or nothing if that function was not running."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if not frames or frames[0].filename == __file__:
        return ""
    return f" at {frames[0].filename}:{frames[0].lineno}"
