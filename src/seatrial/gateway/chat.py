"""A chat request, and the chat template and tokenizer with which the model reads it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from seatrial.base.errors import SetupError
from seatrial.gateway.templates import probes
from seatrial.gateway.templates.control_tokens import MASK, find_control_tokens, unmasked
from seatrial.gateway.templates.endings import EndingFinder
from seatrial.gateway.templates.jinja import JinjaTemplate, Message, TemplateError, Tools, at_fixed_time
from seatrial.gateway.templates.rendering import ChatTemplate
from seatrial.trainer.config import ModelConfig
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.trainer.turns import Tokens

__all__ = ["AlignedText", "Chat", "ChatRequest", "Message", "TemplateError", "Tools"]

_DEFAULT_CONTEXT = 32768


@dataclass(frozen=True)
class ChatRequest:
    """What an agent asks of the model. The adapter of each wire API turns its own requests into this."""

    messages: Sequence[Message]
    tools: Tools = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class AlignedText:
    """The text of sampled tokens, cut into pieces. A piece is the fewest tokens that make whole characters.

    Piece `i` is the characters from `text_bounds[i]` up to `text_bounds[i + 1]`, and likewise for its tokens.
    """

    text: str
    text_bounds: Sequence[int]
    token_bounds: Sequence[int]


class Chat:
    """Renders messages with a model's chat template, and converts between text and the model's tokens."""

    def __init__(self, model: ModelConfig, vocabulary: TokenizerSpec) -> None:
        """Raises a `SetupError` if the chat template does not work."""
        self.name = model.name
        self.vocabulary = vocabulary
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._eos: str = vocabulary.special_tokens["eos_token"]
        self._eos_id = self.encode(self._eos, at_start=True)[-1]

        self.users_template = model.read_chat_template()
        """The text of `model.chat_template`, if that is set."""
        plain, with_tools = _jinja_templates(model, vocabulary, self.users_template)
        self.control_tokens = find_control_tokens(self._tokenizer, plain.source + with_tools.source)
        self.template = ChatTemplate(plain, with_tools, self.control_tokens.values())
        self._check_template()

        ids = {spelling: token for token, spelling in self.control_tokens.items()}
        declared = {self._eos, *(spelling for spelling, token in ids.items() if token in vocabulary.end_tokens)}
        found = EndingFinder(self.template.try_render, ids, declared).find()
        self.endings = frozenset({*declared, *found})
        """The spelling of everything that ends a reply."""
        self.stop_tokens = vocabulary.end_tokens | {ids[ending] for ending in found if ending in ids}
        self.stop_strings = tuple(ending for ending in found if ending not in ids and ending not in declared)
        """The endings for which the tokenizer has no token, as when a base model is given a chat model's template."""
        self.end_of_turn = next((ending for ending in found[:1] if ending in ids), self._eos)

    def context_tokens(self, chosen: int | None) -> int:
        """Returns the context length of the run: the user's choice, or a default that the model can reach."""
        limit = self.vocabulary.max_positions
        if chosen and limit and chosen > limit:
            raise SetupError(f"rollout.max_context: {self.name} reaches only {limit} tokens. Set that or less.")
        return chosen or min(limit or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)

    def render(self, messages: Sequence[Message], tools: Tools = None, *, reply: bool = True) -> str:
        """Returns the text of a conversation. With `reply`, the text ends by opening a reply."""
        return unmasked(self.template.render(messages, tools, reply=reply))

    def encode(self, text: str, *, at_start: bool) -> Tokens:
        """Returns the tokens of `text`, as the start of a prompt or as a later part of one. Masked text stays text."""
        first, *later = text.split(MASK)
        tokens = list(self._encode_piece(first, at_start=at_start))
        for piece in later:
            tokens += self._encode_piece(piece, at_start=False)
        return tuple(tokens)

    def _encode_piece(self, text: str, *, at_start: bool) -> Tokens:
        if at_start:
            return tuple(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        # Some tokenizers put a space before a text. After a special token, they do not.
        return self._encode_piece(self._eos + text, at_start=True)[1:]

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the tokens as they read in the middle of a text, with special tokens spelled out."""
        text: str = self._tokenizer.decode([self._eos_id, *tokens], skip_special_tokens=False)
        return text.removeprefix(self._eos)

    def align(self, tokens: Tokens) -> AlignedText:
        """Decodes the tokens, and notes which characters came from which of them."""
        stream = DecodeStream(skip_special_tokens=False)
        stream.step(self._tokenizer, self._eos_id)
        pieces = []
        text_bounds = array("i", [0])
        token_bounds = array("i", [0])
        for end, token in enumerate(tokens, 1):
            piece = stream.step(self._tokenizer, token)
            if piece is None and end == len(tokens):  # The turn was cut in the middle of a character.
                piece = self.decode(tokens[token_bounds[-1] :])
            if piece is not None:
                pieces.append(piece)
                text_bounds.append(text_bounds[-1] + len(piece))
                token_bounds.append(end)
        return AlignedText("".join(pieces), text_bounds, token_bounds)

    def _check_template(self) -> None:
        key = "model.name"
        advice = "Check model.chat_template_kwargs, or set model.chat_template to a file with another template."
        if self.users_template:
            key = "model.chat_template"
            advice = "Check that the file is a Jinja chat template, and check model.chat_template_kwargs."
        try:
            prompt = self.render([probes.ASKED])
            self.render([probes.ASKED, probes.reply(probes.ANSWER)], reply=False)
        except TemplateError as error:
            raise SetupError(f"{key}: {str(error).rstrip('.')}. {advice}") from error
        if probes.QUESTION not in prompt:
            raise SetupError(f"{key}: The chat template of {self.name} leaves out the user's message. {advice}")


def _jinja_templates(
    model: ModelConfig, vocabulary: TokenizerSpec, users_template: str | None
) -> tuple[JinjaTemplate, JinjaTemplate]:
    """Returns the template for requests without tools, and the one for requests with tools."""
    if not users_template and not vocabulary.chat_template:
        raise SetupError(
            f"model.name: {model.name} has no chat template. Use its instruction-tuned version, or set "
            "model.chat_template to a file with a Jinja chat template."
        )
    variables = vocabulary.special_tokens | model.chat_template_kwargs
    plain = at_fixed_time(users_template or vocabulary.chat_template, vocabulary.now)
    with_tools = at_fixed_time(users_template or vocabulary.tools_template, vocabulary.now)
    return JinjaTemplate(plain, variables, model.name), JinjaTemplate(with_tools, variables, model.name)
