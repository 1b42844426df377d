"""Labels of any shape, as pairs of replies to one prompt."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from align_mol.config import Reward
from align_mol.data.conversations import prompt_in, reply_in
from align_mol.data.pairs import OTHER_PROMPT, AnyPair, Pair, is_yes_no, number_in
from align_mol.data.ratings import from_ratings
from align_mol.data.sheets import MARK
from align_mol.data.tables import Row, describe, parts, read_rows
from align_mol.errors import AlignMolError

MIN_PROMPTS = 5  # one for each fold of the cross-validation


@dataclass(frozen=True)
class Labels:
    pairs: list[AnyPair]
    shape: str
    rows: int
    skipped: dict[str, int]  # by reason

    @property
    def yes_no(self) -> bool:
        """Whether most pairs say of each reply that it has the quality or lacks it, and not only which is better."""
        return 2 * sum(map(is_yes_no, self.pairs)) >= len(self.pairs)


def read_labels(source: Any, reward: Reward, seed: int, limit: int | None = None) -> Labels:
    """Read pairs, winners, ratings or thumbs. A `limit` draws that many pairs from each file with the seed."""
    skipped: Counter[str] = Counter()
    pairs, shapes, count = [], [], 0
    for part in parts(source):
        rows, chance = list(read_rows(part, reward.columns)), random.Random(seed)
        shape, found = _by_shape(rows, reward, chance, skipped)
        pairs += chance.sample(found, limit) if limit is not None and len(found) > limit else found
        shapes.append(shape)
        count += len(rows)
    if reward.minimize and reward.direction == 1 and set(shapes) == {"pairs"}:
        raise AlignMolError(f"{describe(source)}: pairs already say which reply is better. Remove `minimize`.")
    decided = {pair.group for pair in pairs if pair.target != 0.5}
    if len(decided) < MIN_PROMPTS:
        raise AlignMolError(
            f"{describe(source)}: {len(decided)} prompts have a better and a worse reply, "
            f"and {MIN_PROMPTS} is the least. Ratings of more than two levels are compared only within a prompt."
        )
    return Labels(pairs, " and ".join(dict.fromkeys(shapes)), count, dict(skipped))


def _by_shape(
    rows: list[Row], reward: Reward, chance: random.Random, skipped: Counter[str]
) -> tuple[str, list[AnyPair]]:
    columns = rows[0].cells
    if MARK in columns:  # from `suggest`, so `column` is about another file
        filled = [row for row in rows if row.has("winner")]
        skipped.update("rows with no winner yet" for row in rows if not row.has("winner"))
        return "pairs", list(_from_pairs(filled, None, skipped))
    if "chosen" in columns or ("response_0" in columns and "response" not in columns):
        return "pairs", list(_from_pairs(rows, reward.column, skipped))
    if {"response", "completion", "output", "messages", "conversations"} & columns.keys():
        return from_ratings(rows, reward, chance, skipped)
    raise rows[0].error(
        "labels need the columns prompt, chosen and rejected, or prompt, response and a rating. "
        f"Found: {', '.join(columns)}. `columns` maps other names."
    )


def _from_pairs(rows: Iterable[Row], column: str | None, skipped: Counter[str]) -> Iterator[Pair]:
    for row in rows:
        if "chosen" in row.cells:
            sides = "chosen", "rejected"
            target = number_in(row, column or "preference") if column or row.has("preference") else 1.0
        else:
            sides = "response_0", "response_1"
            target = 1 - number_in(row, column or "winner")
        if not 0 <= target <= 1:
            raise row.error(f"'{column or ('preference' if 'chosen' in sides else 'winner')}' must lie from 0 to 1.")
        prompt = prompt_in(row)
        first, second = (reply_in(row, side, prompt) for side in sides)
        if first is None or second is None:
            skipped[OTHER_PROMPT] += 1
        elif first == second:
            skipped["rows with the same reply twice"] += 1
        else:
            yield Pair(prompt, first, second, target)
