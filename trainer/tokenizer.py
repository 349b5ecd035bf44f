"""A model's tokenizer and chat template as plain data.

transformers' loaders import torch. So `model/loading.py` runs them in the trainer's process, and the driver works from
this record.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class TokenizerSpec:
    """All that the gateway needs to turn a chat into token ids, and token ids into a reply."""

    tokenizer_json: str
    """The tokenizer, as `tokenizers.Tokenizer.from_str` reads it."""
    special_tokens: dict[str, Any]
    """The variables that a chat template may use, such as `bos_token`."""
    end_tokens: frozenset[int]
    """The ids that end a reply."""
    chat_template: str
    """Empty for a model that has none, such as a base model."""
    tools_template: str
    """The chat template for a request that has tools. Most models have the same one for both."""
    response_template: dict[str, Any] | None
    """The tokenizer's own description of how to parse a reply, if it has one."""
    max_positions: int | None
    """The longest context that the model's config allows."""
    now: datetime | None = None
    """The time that a chat template gets when it asks for the time. By default it is the real one."""
