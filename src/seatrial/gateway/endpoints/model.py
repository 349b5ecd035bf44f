"""An endpoint as the model that the gateway serves."""

from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from seatrial.gateway.endpoints.client import Endpoint
from seatrial.gateway.session import ServedModel
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.trainer.turns.text_turn import PLACEHOLDER

_END = "<|end|>"
_PLAIN_TEMPLATE = """\
{%- if tools %}tools: {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
    {{- message.role }}:{{ "\\n" }}{{ message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- "<tool_call>" }}{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
        {{- "</tool_call>" }}
    {%- endfor %}
    {{- "<|end|>" }}
{%- endfor %}
{%- if add_generation_prompt %}assistant:{{ "\\n" }}{% endif %}"""


@dataclass(frozen=True)
class EndpointModel(ServedModel):
    """The server's tokenizer and template are unknown, and no request to it passes through `chat` or `parser`.

    Those have the `plain_tokenizer`. They serve the replies that Seatrial writes itself: the scripted model of the
    first-task check, and the answers to side calls.
    """

    endpoint: Endpoint


def plain_tokenizer(endpoint: Endpoint) -> TokenizerSpec:
    """A tokenizer of bytes, with a template that takes any conversation, and the endpoint's context length."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces.insert(PLACEHOLDER, _END)
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return TokenizerSpec(
        tokenizer_json=tokenizer.to_str(),
        special_tokens={"eos_token": _END},
        end_tokens=frozenset({PLACEHOLDER}),
        chat_template=_PLAIN_TEMPLATE,
        tools_template=_PLAIN_TEMPLATE,
        response_template=None,
        max_positions=_listed_context(endpoint),
    )


def _listed_context(endpoint: Endpoint) -> int | None:
    """The context length in the server's list of models, under any of the names that servers have for it."""
    match endpoint.listing:
        case (
            {"max_model_len": int(size)}
            | {"context_length": int(size)}
            | {"context_window": int(size)}
            | {"meta": {"n_ctx": int(size)}}
        ):
            return size or None
    return None
