"""Labels of any shape, as pairs of replies to one prompt."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, combinations
from statistics import fmean
from typing import Any, NamedTuple

from align_mol.config import Reward
from align_mol.data.conversations import Messages, opening, prompt_in, reply_in
from align_mol.data.sheets import MARK
from align_mol.data.tables import Row, describe, read_rows
from align_mol.errors import AlignMolError
from align_mol.storage import fingerprint

MIN_PROMPTS = 5  # one for each fold of the cross-validation
MAX_PAIRS_PER_PROMPT = 256  # from ratings, whose pairs grow with the square of the replies
MAX_RATED_PER_PROMPT = 1000

_OTHER_PROMPT = "rows whose replies answer different conversations"


class Pair(NamedTuple):
    prompt: Messages
    first: str
    second: str
    target: float  # the chance that the first is better


@dataclass(frozen=True)
class Labels:
    pairs: list[Pair]
    shape: str
    rows: int
    skipped: dict[str, int]  # by reason


def read_labels(source: Any, reward: Reward, seed: int, limit: int | None = None) -> Labels:
    """Read pairs, winners or ratings. With a `limit`, that many pairs are drawn from each file with the seed."""
    skipped: Counter[str] = Counter()
    pairs, shapes, count = [], [], 0
    for part in source if isinstance(source, tuple) else [source]:
        rows, chance = list(read_rows(part)), random.Random(seed)
        shape, found = _by_shape(rows, reward, chance, skipped)
        pairs += chance.sample(found, limit) if limit is not None and len(found) > limit else found
        shapes.append(shape)
        count += len(rows)
    if reward.minimize and reward.direction == 1 and "ratings" not in shapes:
        raise AlignMolError(f"{describe(source)}: pairs already say which reply is better. Remove `minimize`.")
    decided = {opening(pair.prompt) for pair in pairs if pair.target != 0.5}
    if len(decided) < MIN_PROMPTS:
        raise AlignMolError(
            f"{describe(source)}: {len(decided)} prompts have a better and a worse reply, "
            f"and {MIN_PROMPTS} is the least. Only replies to the same prompt are compared."
        )
    return Labels(pairs, " and ".join(dict.fromkeys(shapes)), count, dict(skipped))


def _by_shape(rows: list[Row], reward: Reward, chance: random.Random, skipped: Counter[str]) -> tuple[str, list[Pair]]:
    columns = rows[0].cells
    if MARK in columns:  # from `suggest`, so `column` is about another file
        filled = [row for row in rows if row.has("winner")]
        skipped.update("rows with no winner yet" for row in rows if not row.has("winner"))
        return "pairs", list(_from_pairs(filled, None, skipped))
    if "response" in columns and "chosen" not in columns:
        return "ratings", list(_from_ratings(rows, reward, chance, skipped))
    if "chosen" in columns or "response_0" in columns:
        return "pairs", list(_from_pairs(rows, reward.column, skipped))
    raise rows[0].error(
        "labels need the columns prompt, chosen and rejected, or prompt, response and a rating. "
        f"Found: {', '.join(columns)}."
    )


def pair_key(prompt: Messages, first: str, second: str) -> str:
    return fingerprint(prompt, sorted((first, second)))


def _number(row: Row, column: str) -> float:
    value = row[column]
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise row.error(f"'{column}' is {row[column]!r}. Write a number such as 3 or 0.5, with a decimal point.")
    return number


def _from_pairs(rows: Iterable[Row], column: str | None, skipped: Counter[str]) -> Iterator[Pair]:
    for row in rows:
        if "chosen" in row.cells:
            sides = "chosen", "rejected"
            target = _number(row, column or "preference") if column or row.has("preference") else 1.0
        else:
            sides = "response_0", "response_1"
            target = 1 - _number(row, column or "winner")
        if not 0 <= target <= 1:
            raise row.error(f"'{column or ('preference' if 'chosen' in sides else 'winner')}' must lie from 0 to 1.")
        prompt = prompt_in(row)
        first, second = (reply_in(row, side, prompt) for side in sides)
        if first is None or second is None:
            skipped[_OTHER_PROMPT] += 1
        elif first == second:
            skipped["rows with the same reply twice"] += 1
        else:
            yield Pair(prompt, first, second, target)


def _from_ratings(rows: list[Row], reward: Reward, chance: random.Random, skipped: Counter[str]) -> Iterator[Pair]:
    column = reward.column or "rating"
    prompts: dict[str, Messages] = {}
    ratings: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    if not any(row.has(column) for row in rows):
        raise rows[0].error(f"no ratings in '{column}'. Set `column` to one of: {', '.join(rows[0].cells)}.")
    for row in rows:
        prompt = prompt_in(row)
        reply = reply_in(row, "response", prompt)
        if reply is None or not row.has(column):
            skipped[_OTHER_PROMPT if reply is None else "rows with no rating"] += 1
            continue
        key = fingerprint(prompt)
        prompts[key] = prompt
        ratings[key][reply].append(_number(row, column) * (-1 if reward.minimize else 1))
        if len(ratings[key]) > MAX_RATED_PER_PROMPT:
            raise row.error(f"this prompt has more than {MAX_RATED_PER_PROMPT} rated replies. Keep fewer.")
    for key, replies in ratings.items():
        ranked = sorted(((fmean(values), reply) for reply, values in replies.items()), reverse=True)
        pairs = [Pair(prompts[key], a, b, 1.0) for (high, a), (low, b) in combinations(ranked, 2) if high > low]
        if not pairs:
            skipped["rows whose prompt has no other rating to compare with"] += len([*chain(*replies.values())])
        if len(pairs) > MAX_PAIRS_PER_PROMPT:
            skipped[f"pairs beyond {MAX_PAIRS_PER_PROMPT} for one prompt"] += len(pairs) - MAX_PAIRS_PER_PROMPT
            pairs = chance.sample(pairs, MAX_PAIRS_PER_PROMPT)
        yield from pairs
