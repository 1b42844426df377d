"""Rated replies as pairs: within a prompt, or for thumbs up and down across prompts."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations, product
from statistics import fmean
from typing import NamedTuple

from align_mol.config import Reward
from align_mol.data.conversations import Messages, opening, own_reply, prompt_in
from align_mol.data.pairs import AnyPair, CrossPair, Pair, YesNoPair, number_in
from align_mol.data.tables import Row
from align_mol.storage import fingerprint

MAX_PAIRS_PER_PROMPT = 256  # pairs grow with the square of the replies
MAX_RATED_PER_PROMPT = 1000


class _Rated(NamedTuple):
    prompt: Messages
    replies: dict[str, list[float]]  # higher is better

    def ranked(self) -> list[tuple[float, str]]:
        return sorted(((fmean(values), reply) for reply, values in self.replies.items()), reverse=True)


def from_ratings(
    rows: list[Row], reward: Reward, chance: random.Random, skipped: Counter[str]
) -> tuple[str, list[AnyPair]]:
    """The shape and the pairs. Ratings of two levels count as thumbs if most have nothing to compare with."""
    prompts = _read(rows, reward, skipped)
    alone = [rated for rated in prompts if len({value for value, _ in rated.ranked()}) == 1]
    levels = {value for rated in prompts for values in rated.replies.values() for value in values}
    middle = fmean(levels) if len(levels) == 2 else None
    if middle is not None and 2 * len(alone) > len(prompts):
        shape, groups = "thumbs", _across_prompts(prompts, middle, chance)
    else:
        shape, groups = "ratings", (_within_prompt(rated, middle) for rated in prompts)
        count = sum(len(values) for rated in alone for values in rated.replies.values())
        skipped += {"rows whose prompt has no other rating to compare with": count}
    found: list[AnyPair] = []
    for pairs in groups:
        if len(pairs) > MAX_PAIRS_PER_PROMPT:
            skipped[f"pairs beyond {MAX_PAIRS_PER_PROMPT} for one prompt"] += len(pairs) - MAX_PAIRS_PER_PROMPT
        found += chance.sample(pairs, MAX_PAIRS_PER_PROMPT) if len(pairs) > MAX_PAIRS_PER_PROMPT else pairs
    return shape, found


def _read(rows: list[Row], reward: Reward, skipped: Counter[str]) -> list[_Rated]:
    column = reward.column or ("label" if "label" in rows[0].cells and "rating" not in rows[0].cells else "rating")
    if not any(row.has(column) for row in rows):
        raise rows[0].error(f"no ratings in '{column}'. Set `column` to one of: {', '.join(rows[0].cells)}.")
    prompts: dict[str, _Rated] = {}
    for row in rows:
        prompt = prompt_in(row)
        reply = own_reply(row, prompt)
        if reply is None or not row.has(column):
            skipped["rows with no reply to their prompt" if reply is None else "rows with no rating"] += 1
            continue
        replies = prompts.setdefault(fingerprint(prompt), _Rated(prompt, defaultdict(list))).replies
        replies[reply].append(number_in(row, column) * (-1 if reward.minimize else 1))
        if len(replies) > MAX_RATED_PER_PROMPT:
            raise row.error(f"this prompt has more than {MAX_RATED_PER_PROMPT} rated replies. Keep fewer.")
    return list(prompts.values())


def _within_prompt(rated: _Rated, middle: float | None) -> list[AnyPair]:
    return [
        (YesNoPair if middle is not None and high > middle > low else Pair)(rated.prompt, a, b, 1.0)
        for (high, a), (low, b) in combinations(rated.ranked(), 2)
        if high > low
    ]


def _across_prompts(prompts: list[_Rated], middle: float, chance: random.Random) -> Iterator[list[AnyPair]]:
    """Whole conversations are dealt into groups with both thumbs, so that a held-out group shares no reply."""
    conversations: dict[str, list[_Rated]] = defaultdict(list)
    for rated in prompts:
        conversations[opening(rated.prompt)].append(rated)
    groups: list[dict[bool, list[tuple[Messages, str]]]] = [{True: [], False: []}]
    for name in chance.sample(sorted(conversations), len(conversations)):
        for rated in conversations[name]:
            for value, reply in rated.ranked():
                groups[-1][value > middle] += [(rated.prompt, reply)] * (value != middle)
        if all(groups[-1].values()):
            groups.append({True: [], False: []})
    rest = groups.pop()
    for number, group in enumerate(groups):
        ups, downs = (group[side] + rest[side] * (number == 0) for side in (True, False))
        yield [CrossPair(p, up, down, 1.0, q, str(number)) for (p, up), (q, down) in product(ups, downs)]
