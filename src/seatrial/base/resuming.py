"""The sentence that tells the user how to resume the current run. It depends on how the run was started."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_advice = ContextVar("how_to_resume", default="The same command resumes the run.")


def how_to_resume() -> str:
    """Return the sentence. It may end with a command to copy, so put nothing after it in a message."""
    return _advice.get()


@contextmanager
def resumed_by(advice: str) -> Iterator[None]:
    """Make `how_to_resume` return `advice` while the block runs."""
    token = _advice.set(advice)
    try:
        yield
    finally:
        _advice.reset(token)
