"""Renders the report's Jinja templates. Every value is escaped, unless it is `Markup`."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from seatrial.base.text import printable
from seatrial.reporting.report.charts.plots import format_number

_SCRIPTS = ("elements", "data", "address", "plots", "tables", "transcripts", "tasks", "episodes", "errors", "main")
_INVISIBLE_CHARACTERS = re.compile("[\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]")


def render(name: str, /, **values: Any) -> str:
    """Renders the template `name`, a file in `assets/`, with the given variables."""
    return _environment().get_template(name).render(values)


def escape_invisible(text: str) -> str:
    """Applies `printable`, and also escapes the characters that would hide or reorder text in a browser."""
    return _INVISIBLE_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), printable(text))


def _format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 59.5:
        return f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def _query(parameters: Mapping[str, str]) -> str:
    """Returns the query of a view's address. It names a task as the page's data does, with escapes."""
    return urlencode({name: escape_invisible(value) for name, value in parameters.items()})


def _finalize(value: Any) -> Any:
    """Jinja calls this on every value that it prints. `Markup`, a subclass of `str`, is left alone."""
    if type(value) is str:
        return escape_invisible(value)
    return value


def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath("assets", name).read_text(encoding="utf-8"))


def _script() -> Markup:
    """Returns the page's one script. Its files share a scope, and only the last does anything when it loads."""
    return Markup("\n").join([Markup('"use strict";'), *(_asset(f"scripts/{name}.js") for name in _SCRIPTS)])


def _csp_hash(text: str) -> Markup:
    """Returns the hash by which a Content-Security-Policy allows an inline script or style with this text."""
    digest = hashlib.sha256(text.encode()).digest()
    return Markup(f"'sha256-{base64.b64encode(digest).decode()}'")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(asset=_asset, script=_script)
    environment.filters.update(address=_query, visible=escape_invisible)
    environment.filters.update(digest=_csp_hash, duration=_format_duration, short=format_number, count="{:,.0f}".format)
    return environment
