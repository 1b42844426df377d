"""Labeled pairs, and the numbers in a row of labels."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from align_mol.data.conversations import Messages, opening
from align_mol.data.tables import Row
from align_mol.storage import fingerprint

OTHER_PROMPT = "rows whose replies answer different conversations"

_WORDS = dict.fromkeys(("true", "yes", "up", "👍"), "1") | dict.fromkeys(("false", "no", "down", "👎"), "0")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Pair(NamedTuple):
    prompt: Messages
    first: str
    second: str
    target: float  # the chance that the first is better

    @property
    def second_prompt(self) -> Messages:
        return self.prompt

    @property
    def group(self) -> str:
        """Held-out splits keep together the pairs that share this."""
        return opening(self.prompt)


class YesNoPair(Pair):
    """From ratings of two levels: the first reply has the quality, and the second lacks it."""


class CrossPair(NamedTuple):
    """A reply that got a thumbs up, against one to another prompt that got a thumbs down."""

    prompt: Messages
    first: str
    second: str
    target: float
    second_prompt: Messages
    group: str


AnyPair = Pair | CrossPair


def is_yes_no(pair: AnyPair) -> bool:
    return isinstance(pair, YesNoPair | CrossPair)


def openings(pairs: Iterable[AnyPair]) -> set[str]:
    return {opening(prompt) for pair in pairs for prompt in (pair.prompt, pair.second_prompt)}


def pair_key(prompt: Messages, first: str, second: str) -> str:
    return fingerprint(prompt, sorted((first, second)))


def number_in(row: Row, column: str) -> float:
    value = row[column]
    if isinstance(value, str):
        value = value.strip().lower().replace("−", "-")
        if _THOUSANDS.fullmatch(value):
            raise row.error(f"'{column}' is {value}, whose comma may mark decimals or thousands. Use a point or none.")
        value = _WORDS.get(value, value.replace(",", "."))
    try:
        number = float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise row.error(f"'{column}' is {row[column]!r}. Write a number such as 3 or 0.5.")
    return number
