"""Unlabeled prompts: the pool to train on, which stays on disk, and the sets to evaluate on."""

import heapq
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

from align_mol.config import Config
from align_mol.config_types import Files, HubData
from align_mol.data.conversations import Messages, candidates_in, opening, own_reply, prompt_in
from align_mol.data.tables import describe, read_rows
from align_mol.errors import AlignMolError
from align_mol.scratch import DiskSorted
from align_mol.storage import fingerprint

MAX_CANDIDATES = 64
MAX_HELD_OUT = 256

_key = attrgetter("key")


@dataclass(slots=True)
class Prompt:
    key: str
    messages: Messages
    candidates: Sequence[str] = ()  # the user's own, if any
    logged: Sequence[str] = ()  # the user's replies, which join the sampled candidates
    where: str = ""  # the last row that gave it any of those
    objectives: tuple[str, ...] = ()  # whose pools hold it
    held_out: bool = False


@dataclass(frozen=True)
class PromptSet:
    prompts: list[Prompt]
    skipped: dict[str, int]  # by reason


def _join(prompt: Prompt, other: Prompt) -> Prompt:
    prompt.candidates = [*dict.fromkeys((*prompt.candidates, *other.candidates))]
    prompt.logged = [*dict.fromkeys((*prompt.logged, *other.logged))]
    prompt.objectives = tuple(dict.fromkeys(prompt.objectives + other.objectives))
    prompt.where = other.where or prompt.where
    return _within_limit(prompt)


def _within_limit(prompt: Prompt) -> Prompt:
    if len(prompt.candidates) + len(prompt.logged) > MAX_CANDIDATES:
        raise AlignMolError(f"{prompt.where}: this prompt has more than {MAX_CANDIDATES} candidates. Keep fewer.")
    return prompt


def _merged(prompts: Iterable[Prompt]) -> Iterator[Prompt]:
    """One prompt for each run of them with one key."""
    return (_within_limit(reduce(_join, alike)) for _, alike in groupby(prompts, _key))


class _Distinct:
    """The distinct prompts of a source, but for those whose `opening` is in `without`.

    They are ordered by a seeded hash, so a `limit` takes a random sample that every larger limit includes.
    """

    def __init__(
        self,
        source: Any,
        seed: int,
        limit: int | None,
        without: Container[str],
        why: str,
        objectives: tuple[str, ...] = (),
    ) -> None:
        self.source, self.limit, self.objectives = source, limit, objectives
        self.rows = self.left_out = 0
        self._sorted = DiskSorted(self._read(seed, without))
        repeats = self.rows - self.left_out - self._sorted.distinct_keys()
        self.skipped = +Counter({f"prompts {why}": self.left_out, "repeated prompts": repeats})

    def _read(self, seed: int, without: Container[str]) -> Iterator[tuple[str, Any]]:
        keeps_replies = isinstance(self.source, Files | HubData) and self.source.reply_is_candidate
        for row in read_rows(self.source):
            self.rows += 1
            messages = prompt_in(row)
            if without and opening(messages) in without:
                self.left_out += 1
                continue
            candidates = [*dict.fromkeys(candidates_in(row))]
            logged = [reply] if keeps_replies and (reply := own_reply(row, messages)) else []
            yield fingerprint(seed, messages), (messages, candidates, logged, row.where if candidates or logged else "")

    def __iter__(self) -> Iterator[Prompt]:
        prompts = (
            Prompt(key, messages, candidates, logged, where, self.objectives)
            for key, (messages, candidates, logged, where) in self._sorted
        )
        return islice(_merged(prompts), self.limit)

    def held_out(self, share: float) -> list[str]:
        """The first openings, up to that share of them."""
        openings: dict[str, None] = {}
        for prompt in self:
            openings[opening(prompt.messages)] = None
            if len(openings) * share >= MAX_HELD_OUT:
                break
        if len(openings) < 2:
            raise AlignMolError(
                f"{describe(self.source)}: a pool needs 2 or more prompts that no evaluation set holds."
            )
        return list(openings)[: max(round(len(openings) * share), 1)]


def read_prompts(
    source: Any, seed: int, limit: int | None = None, without: Container[str] = (), why: str = ""
) -> PromptSet:
    found = _Distinct(source, seed, limit, without, why)
    return PromptSet(list(found), dict(found.skipped))


class Kind(NamedTuple):
    objectives: tuple[str, ...]
    held_out: bool
    has_candidates: bool


class Pool:
    """The union of the objectives' pools, with a slice of each held out. Iterating reads it from disk, by key."""

    def __init__(self, parts: Sequence[_Distinct] = (), held_out: Iterable[str] = ()) -> None:
        self._parts, self._held_out = parts, frozenset(held_out)
        self.rows = sum(part.rows for part in parts)
        self.skipped = dict(sum((part.skipped for part in parts), Counter[str]()))
        counts = Counter((prompt.objectives, prompt.held_out, bool(prompt.candidates)) for prompt in self)
        self.counts = {Kind(*kind): count for kind, count in counts.items()}
        self.with_candidates = sum(count for kind, count in self.counts.items() if kind.has_candidates)

    def __len__(self) -> int:
        return sum(self.counts.values())

    def __iter__(self) -> Iterator[Prompt]:
        parts = self._parts
        for prompt in parts[0] if len(parts) == 1 else _merged(heapq.merge(*parts, key=_key)):
            prompt.held_out = opening(prompt.messages) in self._held_out
            if len(prompt.candidates) == 1:
                raise AlignMolError(
                    f"{prompt.where}: this prompt has one distinct candidate, and nothing to compare it with. "
                    "Give it two or more, or none to have them sampled."
                )
            yield prompt


def read_pool(config: Config, without: Container[str]) -> Pool:
    """Prompts whose opening is in `without` are left out."""
    sources: dict[Any, tuple[Any, list[str]]] = {}
    for name, objective in config.objectives.items():
        source = config.prompts if objective.prompts is None else objective.prompts
        sources.setdefault(id(source), (source, []))[1].append(name)
    parts = [
        _Distinct(source, config.seed, config.max_prompts, without, "that are in an evaluation set", tuple(names))
        for source, names in sources.values()
    ]
    return Pool(parts, (text for part in parts for text in part.held_out(config.training.held_out)))
