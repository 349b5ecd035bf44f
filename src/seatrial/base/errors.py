"""The failures that Seatrial explains to its user, and helpers that word messages and keep secrets out of them.

Any other exception is a bug, and keeps its traceback.
"""

import difflib
import pkgutil
import shlex
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any


class SeatrialError(Exception):
    """The base of all expected failures. The message says what is wrong and what to do, and hides known secrets."""

    exit_code = 1

    def __init__(self, *parts: str) -> None:
        super().__init__(*map(redacted, parts))  # Prefect stores the text of every exception.

    def add_advice(self, advice: str) -> None:
        """End the message with further lines, unless `advice` is empty."""
        if not advice:
            return
        *earlier, last = self.args
        self.args = (*earlier, f"{last}\n{redacted(advice)}")


class SetupError(SeatrialError):
    """The user's input or set-up is wrong. `problems` lists every problem that was found, each with its fix."""

    exit_code = 2

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        bullets = [f"- {problem}" for problem in self.problems]
        return "\n".join([f"{len(self.problems)} problems:", *bullets])


class TransientError(SeatrialError):
    """A temporary failure, such as a lost connection. The stage that raised it is retried."""


class RunStoppedError(SeatrialError):
    """The run was told to stop, and can be resumed."""


class DiskFullError(SeatrialError):
    """A disk is full. The run stops, and can be resumed after the user has freed some space."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice that is closest to `word`, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]}?"


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type's name if the message is empty."""
    for line in str(error).splitlines():
        if line.strip():
            return line.strip()
    return type(error).__name__


def import_user_function(key: str, name: str) -> Callable[..., Any]:
    """Import the `module:function` that the config's `key` names, or raise a `SetupError` that says why not."""
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except Exception as error:  # The user's module may raise anything.
        raise SetupError(f"{key}: {name} cannot be imported: {first_line(error)}") from error
    if not callable(function):
        raise SetupError(f"{key}: {name} is not a function.")
    return function


def missing_extra_message(what: str, extra: str) -> str:
    """Return a message which says that `what` needs an optional dependency, with the command that installs it.

    The command names this Python. In an environment without Seatrial, it would fetch whichever package has our name.
    """
    python = shlex.quote(sys.executable)
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f"{what} is an extra. Run: {installer} 'seatrial[{extra}]'"


_MIN_SECRET_LENGTH = 8
"""A shorter secret would also match ordinary words."""

_known_secrets: set[str] = set()


def remember_secret(secret: str | None) -> None:
    """Register a credential, so that `redacted` hides it from now on."""
    if secret and len(secret) >= _MIN_SECRET_LENGTH:
        _known_secrets.add(secret)


def redacted(text: str) -> str:
    """Return `text` with every registered credential replaced by "[secret]"."""
    for secret in sorted(_known_secrets.copy(), key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return text
