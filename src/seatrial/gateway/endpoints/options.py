"""Checks the options that choose what `eval` and `teach` sample. The command line does so before Prefect starts."""

from collections.abc import Sequence

from seatrial.base.errors import SetupError


def check_options(
    endpoint: str | None,
    *,
    checkpoint: str | None = None,
    endpoint_options: Sequence[object] = (),
    counts: Sequence[int | None] = (),
) -> None:
    """Raises a `SetupError` for options that cannot go together."""
    if endpoint is not None and checkpoint:
        raise SetupError("--checkpoint and --endpoint each name a model to score. Give only one of them.")
    if endpoint is None and any(option is not None for option in endpoint_options):
        raise SetupError("--model, --key-variable and --extra-body need --endpoint. For a local model, set model.name.")
    if any(count is not None and count < 1 for count in counts):
        raise SetupError("The numbers of samples, tasks and tries must be 1 or more.")
