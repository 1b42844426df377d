"""The one exception that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class AlignMolError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the valid ones."""
    names = list(valid)
    nearest = get_close_matches(wrong, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


class NoTradeoffError(AlignMolError):
    """`pick` found no trade-off that surely meets the floors and caps."""
