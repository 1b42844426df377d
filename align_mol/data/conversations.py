"""Prompts and replies, out of the shapes in which rows hold them."""

import re
from typing import Any

from align_mol.data.tables import Row

Messages = list[dict[str, str]]

_HH_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_HELPSTEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
_ROLES = ("system", "user", "assistant")


def _text(value: Any, row: Row, column: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise row.error(f"'{column}' must be text, but holds a {type(value).__name__}.")
    text = str(value).replace("\r\n", "\n").strip()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise row.error(f"'{column}' holds half a character (a lone surrogate). Remove it.") from None
    return text


def _turns(parts: list[str]) -> Messages:
    speakers = ["assistant" if speaker == "Assistant" else "user" for speaker in parts[::2]]
    return [{"role": role, "content": text.strip()} for role, text in zip(speakers, parts[1::2], strict=True)]


def messages_in(row: Row, column: str) -> Messages:
    """A list of messages, an HH-RLHF transcript, a HelpSteer2 prompt, or plain text as one user turn."""
    value = row[column]
    if not isinstance(value, list):
        text = _text(value, row, column)
        if text.startswith("Human:") and "\n\nAssistant:" in text:
            return _turns(_HH_TURN.split(text)[1:])
        if "<extra_id_1>" in text:
            return _turns(["User", *_HELPSTEER_TURN.split(text)])
        return [{"role": "user", "content": text}]
    if not all(isinstance(turn, dict) and turn.get("role") in _ROLES and "content" in turn for turn in value):
        raise row.error(f"each message in '{column}' needs `content` and a `role` out of {', '.join(_ROLES)}.")
    return [{"role": turn["role"], "content": _text(turn["content"], row, column)} for turn in value]


def prompt_in(row: Row) -> Messages:
    """The conversation that a row wants a reply to. A closing assistant turn is left out."""
    column = next((name for name in ("prompt", "messages", "chosen") if row.has(name)), "prompt")
    messages = messages_in(row, column)
    if row.has("chosen") and isinstance(row["chosen"], list) and len(row["chosen"]) > 1:
        messages = messages_in(row, "chosen")  # the whole conversation, of which `prompt` repeats a part
    elif column == "chosen" and len(messages) == 1:
        raise row.error("the row has no 'prompt', and 'chosen' is not a whole conversation.")
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or messages[-1]["role"] != "user" or (len(messages) == 1 and not messages[0]["content"]):
        raise row.error(f"'{column}' holds no user message to reply to. Fill it in or remove the row.")
    return messages


def reply_in(row: Row, column: str, prompt: Messages) -> str | None:
    """The reply in a column that holds text or a conversation. None if that conversation is not `prompt`."""
    if not isinstance(row[column], list) and (row.has("prompt") or row.has("messages")):
        return _text(row[column], row, column)
    messages, replies = messages_in(row, column), []
    while messages and messages[-1]["role"] == "assistant":
        replies.append(messages.pop()["content"])
    if not replies:
        raise row.error(f"'{column}' must end with an assistant message.")
    return "\n\n".join(reversed(replies)) if messages in ([], prompt) else None


def candidates_in(row: Row) -> list[str]:
    if not row.has("candidates"):
        return []
    if not isinstance(row["candidates"], list):
        raise row.error("'candidates' must be a list of replies, which needs JSON or Parquet.")
    return [_text(candidate, row, "candidates") for candidate in row["candidates"]]


def opening(messages: Messages) -> str:
    """The first user message. Held-out splits keep together all that share it."""
    return " ".join(next(turn["content"] for turn in messages if turn["role"] == "user").casefold().split())


def as_given(messages: Messages) -> str | Messages:
    """A one-turn prompt as a string, a conversation as a copy of its messages."""
    return messages[0]["content"] if len(messages) == 1 else [dict(turn) for turn in messages]
