"""Conversations as token ids, by the model's own chat template."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jinja2 import TemplateError

from align_mol.data.conversations import Messages
from align_mol.errors import AlignMolError

# For models that come without a template.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)


class Reply(NamedTuple):
    text: str
    ids: list[int]  # with the end-of-turn token, unless cut: a policy trained on that would learn to stop early
    cut: bool


@dataclass(frozen=True)
class Exchange:
    """A prompt and some replies to it."""

    messages: Messages
    prompt_ids: list[int]
    replies: list[Reply]


def render(tokenizer: Any, messages: Messages, awaiting_reply: bool) -> str:
    """The chat template's text. Thinking is off, here and so in every stage."""
    try:
        text: str = tokenizer.apply_chat_template(
            messages, add_generation_prompt=awaiting_reply, tokenize=False, enable_thinking=False
        )
    except TemplateError as error:
        start = messages[-1]["content"][:60]
        raise AlignMolError(f"The model's chat template refuses the conversation with {start!r}: {error}") from None
    return text


def shorten(messages: Messages, encode: Callable[[Messages], Any], excess: Callable[[Any], int]) -> tuple[Any, bool]:
    """Encode a prompt so that nothing is in `excess`, and say whether it had to lose text for that.

    The oldest turns go first, then the start of the last user message. The system prompt stays.
    """
    system = messages[:1] if messages[0]["role"] == "system" else []
    turns = messages[len(system) :]
    if excess(encoded := encode(messages)) <= 0:
        return encoded, False
    starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    first_fit = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: excess(encode(system + turns[at:])) <= 0)
    turns = turns[starts[first_fit] :]
    while (over := excess(encoded := encode(system + turns))) > 0:
        if not (text := turns[0]["content"]):
            raise AlignMolError("A system prompt leaves no room for a message. Shorten it or raise max_prompt_tokens.")
        turns = [turns[0] | {"content": text[over:]}]
    return encoded, True


def _hinted(messages: Messages, hint: str) -> Messages:
    """A hint follows the conversation's own system prompt, or becomes it."""
    own = [turn["content"] for turn in messages[:1] if turn["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join([*own, hint])}, *messages[len(own) :]] if hint else messages


class Chat:
    """The policy's tokenizer, with the run's limits on length."""

    def __init__(self, tokenizer: Any, max_prompt_tokens: int, max_reply_tokens: int, stop_ids: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        self.max_prompt_tokens, self.max_reply_tokens = max_prompt_tokens, max_reply_tokens
        if tokenizer.chat_template is None:
            tokenizer.chat_template = PLAIN_TEMPLATE
        self.can_think = "enable_thinking" in str(tokenizer.chat_template)
        self.end_of_turn = self._find_end_of_turn()
        self.stop_ids = {self.end_of_turn, tokenizer.eos_token_id, *stop_ids} - {None}

    def _encode(self, text: str, **options: Any) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)
        return ids

    def _find_end_of_turn(self) -> int:
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
        closing = self._encode(render(self.tokenizer, turns, awaiting_reply=False).rpartition("Goodbye")[2])
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return next((token for token in closing if token in special), self.tokenizer.eos_token_id)

    def _fit(self, messages: Messages) -> tuple[tuple[Messages, list[int]], bool]:
        return shorten(
            messages,
            lambda turns: (turns, self._encode(render(self.tokenizer, turns, awaiting_reply=True))),
            lambda encoded: len(encoded[1]) - self.max_prompt_tokens,
        )

    def fit_prompt(self, messages: Messages) -> tuple[list[int], bool]:
        """A prompt's ids, and whether it was shortened."""
        (_, ids), shortened = self._fit(messages)
        return ids, shortened

    def prompt(self, messages: Messages, hint: str = "") -> list[int]:
        return self.fit_prompt(_hinted(messages, hint))[0]

    def as_read(self, messages: Messages, hint: str) -> Messages:
        """What `prompt` leaves of the messages, for a server that renders them itself."""
        return self._fit(_hinted(messages, hint))[0][0]

    def written(self, text: str, cut: bool = False) -> Reply:
        """A reply that someone else wrote, cut where a sampled one would be, if they have not `cut` it already."""
        ids = self._encode(text, split_special_tokens=True)
        if len(ids) < self.max_reply_tokens and not (cut and ids):
            return Reply(text, [*ids, self.end_of_turn], cut=False)
        return self.sampled(ids[: self.max_reply_tokens])

    def sampled(self, ids: list[int]) -> Reply:
        return Reply(self.tokenizer.decode(ids, skip_special_tokens=True).strip(), ids, ids[-1] not in self.stop_ids)

    def exchange(self, messages: Messages, texts: Sequence[str]) -> Exchange:
        return Exchange(messages, self.prompt(messages), [self.written(text) for text in texts])
