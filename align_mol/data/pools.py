"""Unlabeled prompts: the pool to train on and the sets to evaluate on."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from align_mol.config import Config
from align_mol.config_types import Files, HubData
from align_mol.data.conversations import Messages, candidates_in, opening, own_reply, prompt_in
from align_mol.data.tables import describe, read_rows
from align_mol.errors import AlignMolError
from align_mol.storage import fingerprint

MAX_CANDIDATES = 64
MAX_HELD_OUT = 256


@dataclass(slots=True)
class Prompt:
    key: str
    messages: Messages
    candidates: list[str]  # the user's own, if any
    objectives: list[str] = field(default_factory=list)  # whose pools hold it
    held_out: bool = False
    logged: tuple[str, ...] = ()  # the user's replies, which join the sampled candidates


@dataclass(frozen=True)
class Pool:
    prompts: list[Prompt]
    rows: int
    skipped: dict[str, int]  # by reason


def read_prompts(
    source: Any,
    seed: int,
    limit: int | None = None,
    without: Container[str] = (),
    why: str = "that are in an evaluation set",
) -> Pool:
    """The distinct prompts of a source, but for those whose `opening` is in `without`.

    They are ordered by a seeded hash, so a `limit` takes a random sample that every larger limit includes.
    """
    prompts: dict[str, Prompt] = {}
    skipped: Counter[str] = Counter()
    rows, keeps_replies = 0, isinstance(source, Files | HubData) and source.reply_is_candidate
    for row in read_rows(source):
        rows += 1
        messages = prompt_in(row)
        if without and opening(messages) in without:
            skipped[f"prompts {why}"] += 1
            continue
        key = fingerprint(seed, messages)
        if key in prompts:
            skipped["repeated prompts"] += 1
        prompt = prompts.setdefault(key, Prompt(key, messages, []))
        if candidates := candidates_in(row):
            prompt.candidates = list(dict.fromkeys(prompt.candidates + candidates))
        if keeps_replies and (reply := own_reply(row, messages)):
            prompt.logged = tuple(dict.fromkeys((*prompt.logged, reply)))
        if len(prompt.candidates) + len(prompt.logged) > MAX_CANDIDATES:
            raise row.error(f"this prompt has more than {MAX_CANDIDATES} candidates. Keep fewer.")
    return Pool([prompts[key] for key in sorted(prompts)[:limit]], rows, dict(skipped))


def read_pool(config: Config, without: frozenset[str]) -> Pool:
    """The union of the objectives' pools, but for the openings in `without`, with a slice of each held out."""
    sources: dict[Any, tuple[Any, list[str]]] = {}
    for name, objective in config.objectives.items():
        source = config.prompts if objective.prompts is None else objective.prompts
        sources.setdefault(id(source), (source, []))[1].append(name)

    union: dict[str, Prompt] = {}
    skipped: Counter[str] = Counter()
    held_out: set[str] = set()
    rows = 0
    for source, names in sources.values():
        pool = read_prompts(source, config.seed, config.max_prompts, without)
        rows += pool.rows
        skipped.update(pool.skipped)
        for prompt in pool.prompts:
            merged = union.setdefault(prompt.key, prompt)
            if merged is not prompt:
                merged.candidates = list(dict.fromkeys(merged.candidates + prompt.candidates))
                merged.logged = tuple(dict.fromkeys(merged.logged + prompt.logged))
            merged.objectives += names
        openings = list(dict.fromkeys(opening(prompt.messages) for prompt in pool.prompts))
        if len(openings) < 2:
            raise AlignMolError(f"{describe(source)}: a pool needs 2 or more prompts that no evaluation set holds.")
        held_out.update(openings[: min(max(round(len(openings) * config.training.held_out), 1), MAX_HELD_OUT)])
    for prompt in union.values():
        prompt.held_out = opening(prompt.messages) in held_out
        if len(prompt.candidates) == 1:
            raise AlignMolError(
                f"The prompt {opening(prompt.messages)[:60]!r} has one distinct candidate, and nothing to compare it "
                "with. Give it two or more, or none to have them sampled."
            )
    return Pool([union[key] for key in sorted(union)], rows, dict(skipped))
