"""A streaming chat in the terminal, in which the weights can change between turns."""

import sys
from contextlib import suppress

from transformers import TextStreamer

from align_mol.core.tradeoffs import parse
from align_mol.data.conversations import Messages
from align_mol.errors import AlignMolError
from align_mol.replying import Speaker
from align_mol.terminal import printable, say
from align_mol.use import set_weights

_HELP = "/weights a=0.7,b=0.3 changes the trade-off, /again answers once more, /reset forgets, /quit ends."


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" * stream_end, flush=True)


def converse(speaker: Speaker) -> None:
    with suppress(ImportError):  # where there is one, importing it gives `input` editing and history
        import readline  # noqa: F401
    say(_HELP)
    messages: Messages = []
    while True:
        try:
            line = input("> " * sys.stdin.isatty()).strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line == "/quit":
            return
        try:
            messages = _turn(speaker, messages, line)
        except AlignMolError as error:
            say(str(error))
        except KeyboardInterrupt:
            say("\nStopped. That turn is forgotten.")


def _turn(speaker: Speaker, messages: Messages, line: str) -> Messages:
    command, _, rest = line.partition(" ")
    if command == "/weights":
        set_weights(speaker.model, parse(rest))
        return messages
    if not line or line == "/reset":
        return [] if line else messages
    if line == "/again" and messages:
        asked = messages[:-1]
    elif command.startswith("/") and command[1:].isalpha():
        raise AlignMolError(_HELP)
    else:
        asked = [*messages, {"role": "user", "content": line}]
    printer = _Printer(speaker.chat.tokenizer, skip_prompt=True, skip_special_tokens=True)
    return [*asked, {"role": "assistant", "content": speaker.reply(asked, printer)}]
