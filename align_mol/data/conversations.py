"""Prompts and replies, out of the shapes in which rows hold them."""

import json
import re
from contextlib import suppress
from datetime import date
from itertools import groupby
from operator import itemgetter
from typing import Any

from align_mol.data.tables import Row

Messages = list[dict[str, str]]

_HH_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_HELPSTEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant"}
_ROLES |= {"gpt": "assistant", "function_call": "assistant", "tool": "tool", "function": "tool", "observation": "tool"}
_PROMPT_COLUMNS = "prompt", "messages", "conversations", "instruction", "chosen"
MAX_TEXT = 10**6  # characters in one message


def _text(value: Any, row: Row, column: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | date):
        raise row.error(f"'{column}' must be text, but holds a {type(value).__name__}.")
    text = str(value).replace("\r\n", "\n").strip()
    if len(text) > MAX_TEXT:
        raise row.error(f"'{column}' holds a text longer than the limit of {MAX_TEXT:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise row.error(f"'{column}' holds half a character (a lone surrogate). Remove it.") from None
    return text


def _turns(parts: list[str]) -> Messages:
    speakers = ["assistant" if speaker == "Assistant" else "user" for speaker in parts[::2]]
    return [{"role": role, "content": text.strip()} for role, text in zip(speakers, parts[1::2], strict=True)]


def _value(row: Row, column: str) -> Any:
    """A lone message as a list of one, and a list that a CSV cell holds as JSON."""
    value = row[column]
    if isinstance(value, str) and (column != "prompt" or '"role"' in value) and value.startswith("["):
        with suppress(ValueError):
            parsed = json.loads(value)
            if column == "candidates" or (
                parsed and all(isinstance(t, dict) and {"role", "from"} & t.keys() for t in parsed)
            ):
                return parsed
    return [value] if isinstance(value, dict) else value


def _message(turn: Any, row: Row, column: str) -> tuple[str, str]:
    """The role and text of a message as TRL, ShareGPT or OpenAI writes it. Tool calls become text."""
    fields = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role, content = (
        _ROLES.get(str(fields.get("role", fields.get("from"))).lower()),
        fields.get("content", fields.get("value")),
    )
    if role is None or (content is None and "tool_calls" not in fields):
        raise row.error(
            f"each message in '{column}' needs `content` and a `role` out of system, user, assistant, tool."
        )
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise row.error(f"'{column}' holds an image or another part that is not text. Remove the row.")
        content = "\n".join(part["text"] for part in content)
    calls = fields.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise row.error(f"`tool_calls` in '{column}' must be a list of objects.")
    parts = [_text("" if content is None else content, row, column)]
    parts += [f"<tool_call>\n{json.dumps(call.get('function', call), default=str)}\n</tool_call>" for call in calls]
    return role, "\n".join(filter(None, parts))


def messages_in(row: Row, column: str) -> Messages:
    """A list of messages, an HH-RLHF transcript, a HelpSteer2 prompt, or plain text as one user turn."""
    value = _value(row, column)
    if not isinstance(value, list):
        text = _text(value, row, column)
        if text.startswith("Human:") and "\n\nAssistant:" in text:
            return _turns(_HH_TURN.split(text)[1:])
        if "<extra_id_1>" in text:
            return _turns(["User", *_HELPSTEER_TURN.split(text)])
        return [{"role": "user", "content": text}]
    messages: Messages = []
    for role, run in groupby((_message(turn, row, column) for turn in value), key=itemgetter(0)):
        texts = [text for _, text in run]
        if role == "tool":  # many chat templates have no such role
            role, texts = "user", ["\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts)]
        messages += [{"role": role, "content": text} for text in texts]
    return messages


def _prompt_column(row: Row) -> str:
    return next((name for name in _PROMPT_COLUMNS if row.has(name)), "prompt")


def prompt_in(row: Row) -> Messages:
    """The conversation that a row wants a reply to. A closing assistant turn is left out."""
    column = _prompt_column(row)
    messages = messages_in(row, column)
    if row.has("chosen") and isinstance(chosen := _value(row, "chosen"), list) and len(chosen) > 1:
        messages = messages_in(row, "chosen")  # the whole conversation, of which `prompt` repeats a part
    elif column == "chosen" and len(messages) == 1:
        raise row.error("the row has no 'prompt', and 'chosen' is not a whole conversation.")
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or messages[-1]["role"] != "user" or (len(messages) == 1 and not messages[0]["content"]):
        raise row.error(f"'{column}' holds no user message to reply to. Fill it in or remove the row.")
    if column == "instruction" and row.has("input"):
        messages[-1]["content"] = f"{messages[-1]['content']}\n\n{_text(row['input'], row, 'input')}".strip()
    if column in ("instruction", "conversations") and row.has("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row["system"], row, "system")})
    return messages


def own_reply(row: Row, prompt: Messages) -> str | None:
    """The one reply that a row has, in a column of its own or as the closing turn. None if it has none."""
    if column := next((name for name in ("response", "completion", "output") if name in row.cells), None):
        return reply_in(row, column, prompt)
    *_, last = messages_in(row, _prompt_column(row))
    return last["content"] if last["role"] == "assistant" else None


def reply_in(row: Row, column: str, prompt: Messages) -> str | None:
    """The reply in a column that holds text or a conversation. None if that conversation is not `prompt`."""
    if not isinstance(_value(row, column), list) and _prompt_column(row) != "chosen":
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
    if not isinstance(candidates := _value(row, "candidates"), list):
        raise row.error("'candidates' must be a list of replies. In a CSV, write it as JSON.")
    return [_text(candidate, row, "candidates") for candidate in candidates]


def opening(messages: Messages) -> str:
    """The first user message. Held-out splits keep together all that share it."""
    return " ".join(next(turn["content"] for turn in messages if turn["role"] == "user").casefold().split())


def as_given(messages: Messages) -> str | Messages:
    """A one-turn prompt as a string, a conversation as a copy of its messages."""
    return messages[0]["content"] if len(messages) == 1 else [dict(turn) for turn in messages]
