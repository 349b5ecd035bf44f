"""Runs a chat template as transformers does, without loading a tokenizer, which would import torch."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from seatrial.base.errors import first_line
from seatrial.base.text import well_formed

type Message = dict[str, Any]
"""A message in the form that transformers' chat templates take."""
type Tools = list[dict[str, Any]] | None

_ASKS_FOR_TIME = re.compile(r"""\bstrftime_now\(\s*(?P<quote>["'])(?P<format>[^"'\\]*)(?P=quote)\s*\)""")


class TemplateError(ValueError):
    """The chat template cannot render these messages."""


@dataclass(frozen=True)
class JinjaTemplate:
    """The source of a chat template, with the variables that it is given."""

    source: str
    variables: dict[str, Any]
    model_name: str
    no_tools: Tools = None
    """What the template is given for its tools when there are none."""

    def render(self, messages: Sequence[Message], tools: Tools, *, reply: bool) -> str:
        """Returns what `apply_chat_template` would. With `reply`, the text ends by opening a reply."""
        tools = tools or self.no_tools
        arguments: dict[str, Any] = {"tools": tools, "chat_template": self.source, "add_generation_prompt": reply}
        try:
            rendered: Any = render_jinja_template([list(messages)], **arguments, **self.variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateError(f"The chat template of {self.model_name} failed: {first_line(error)}") from error
        return well_formed(rendered[0][0])


def at_fixed_time(source: str, now: datetime | None) -> str:
    """Writes `now` into a template wherever it asks for the time. transformers lets no variable be a function."""
    if now is None:
        return source
    return _ASKS_FOR_TIME.sub(lambda call: json.dumps(now.strftime(call["format"])), source)
