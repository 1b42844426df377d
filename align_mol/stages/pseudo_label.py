"""Stage 2: get candidates for the pool's prompts, and score each with the base model and every reward model.

Candidates and scores are cached one by one, so a larger pool, more candidates or another objective computes only
what is new. The stage then joins them into `pseudo_labels/`, one row a prompt, which is all that distillation reads.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, compress, groupby
from typing import Any

import torch

from align_mol.core.risk import chances_to_differ, mean_chance_to_differ, pooled_spread
from align_mol.data.candidates import Candidate, candidates_for
from align_mol.data.pools import Prompt
from align_mol.data.tokens import Exchange, Reply
from align_mol.errors import AlignMolError
from align_mol.job import Job
from align_mol.policy import server
from align_mol.policy.sampling import Request, sample
from align_mol.rewards.base import Replies
from align_mol.run_folder import summary
from align_mol.scratch import DiskDict
from align_mol.storage import Row, Shards, atomic, fingerprint_ending_in, write_json
from align_mol.terminal import progress
from align_mol.training.examples import token_columns

_PROMPTS_PER_SHARD = 1024
_CHUNK_BATCHES = 16  # work is stored after this many batches' worth of reply tokens

Wanted = tuple[Prompt, list[Candidate]]


def pseudo_label(job: Job, rewards: dict[str, Any]) -> dict[str, Any]:
    config = job.config
    key = fingerprint_ending_in(
        ((prompt.objectives, prompt.held_out, [c.key for c in candidates]) for prompt, candidates in _wanted(job)),
        job.policy_key,
        [(name, rewards[name]["fingerprint"], objective.veto) for name, objective in config.objectives.items()],
    )
    if found := job.once(lambda: summary(job.folder.pseudo_labels, key)):
        return found
    cache = _Cache(job, rewards)
    missing = bytes(not all(cache.is_complete(c.key) for c in candidates) for _, candidates in _wanted(job))
    job.processes.wait()  # all must see the same work left
    budget = _CHUNK_BATCHES * (config.batch_tokens or (1024 if job.device.type == "cpu" else 16384))
    size = max(budget // (config.sampling.candidates * config.sampling.max_new_tokens), 16)
    with progress("Sampling and scoring prompts", sum(job.processes.own(filter(None, missing)))) as advance:
        for chunk in batched(job.processes.own(compress(_wanted(job), missing)), size):
            _gather_candidates(job, cache, chunk)
            advance(len(chunk) // 2)
            _score(job, cache, chunk)
            advance(len(chunk) - len(chunk) // 2)
    return job.once(lambda: _join(job, cache if job.processes.count == 1 else _Cache(job, rewards), rewards, key))


def _wanted(job: Job) -> Iterator[Wanted]:
    prompts = (prompt for prompt in job.inputs.pool if prompt.held_out or job.config.training.data != "labels")
    return ((prompt, candidates_for(prompt, job.config)) for prompt in prompts)


class _Table(DiskDict):
    """The rows of some shards, by key."""

    def __init__(self, shards: Shards) -> None:
        super().__init__((row["key"], row) for row in shards.rows())
        self.shards = shards

    def add(self, rows: list[Row]) -> None:
        self.shards.append(rows)
        self.update((row["key"], row) for row in rows)

    def values(self, candidates: Iterable[Candidate]) -> list[float]:
        return [self[candidate.key]["value"] for candidate in candidates]


class _Cache:
    def __init__(self, job: Job, rewards: dict[str, Any]) -> None:
        self.candidates = _Table(job.folder.shards("candidates", job.policy_key))
        self.log_probs = _Table(job.folder.shards("log-probs", job.policy_key))
        self.scores = {
            name: _Table(job.folder.shards("scores", found["fingerprint"])) for name, found in rewards.items()
        }

    def is_complete(self, key: str) -> bool:
        return all(key in table for table in (self.candidates, self.log_probs, *self.scores.values()))

    def exchange(self, prompt: Prompt, prompt_ids: list[int], keys: Iterable[str]) -> Exchange:
        rows = (self.candidates[key] for key in keys)
        return Exchange(prompt.messages, prompt_ids, [Reply(row["text"], row["ids"], row["cut"]) for row in rows])


def _gather_candidates(job: Job, cache: _Cache, chunk: Sequence[Wanted]) -> None:
    new = [(prompt, c) for prompt, candidates in chunk for c in candidates if c.key not in cache.candidates]
    replies = {c.key: job.chat.written(c.text) for _, c in new if c.text is not None}
    if unwritten := [(prompt, c) for prompt, c in new if c.text is None]:
        replies.update(zip((c.key for _, c in unwritten), _sample(job, unwritten), strict=True))
    cache.candidates.add([{"key": key, **reply._asdict()} for key, reply in replies.items()])


def _sample(job: Job, wanted: list[tuple[Prompt, Candidate]]) -> list[Reply]:
    settings, chat = job.config.sampling, job.chat
    groups = [
        (prompt.messages, hint, [int(c.key, 16) for _, c in alike])
        for (prompt, hint), alike in groupby(wanted, key=lambda item: (item[0], item[1].hint))
    ]
    if settings.server:
        return server.sample(settings.server, chat, settings, [(chat.as_read(m, hint), s) for m, hint, s in groups])
    requests = [Request(chat.prompt(messages, hint), seeds) for messages, hint, seeds in groups]
    return [reply for replies in sample(job.policy, chat, requests, settings) for reply in replies]


def _score(job: Job, cache: _Cache, chunk: Sequence[Wanted]) -> None:
    """Score, without any hint, the candidates that lack a score. One pass serves the base and all the probes."""
    lacking = [(prompt, [c.key for c in candidates if not cache.is_complete(c.key)]) for prompt, candidates in chunk]
    keys = [key for _, some in lacking for key in some]
    exchanges = [cache.exchange(prompt, job.chat.prompt(prompt.messages), some) for prompt, some in lacking]
    replies = Replies(job, exchanges, with_log_probs=any(key not in cache.log_probs for key in keys))

    def store(table: _Table, values: torch.Tensor) -> None:
        table.add([{"key": k, "value": v} for k, v in zip(keys, values.tolist(), strict=True) if k not in table])

    if replies.with_log_probs:
        store(cache.log_probs, replies.reading[1])
    for name, table in cache.scores.items():
        if any(key not in table for key in keys):
            store(table, job.reward_model(name)(replies))


def _join(job: Job, cache: _Cache, rewards: dict[str, Any], key: str) -> dict[str, Any]:
    scales = {
        name: objective.direction * (rewards[name].get("scale") or _unit_spread(job, name, cache.scores[name]))
        for name, objective in job.config.objectives.items()
    }
    differing = {
        name: mean_chance_to_differ(_scores_in_pool(job, name, cache.scores[name]))
        for name, found in rewards.items()
        if found.get("yes_no")
    }
    counts: Counter[str] = Counter()
    with atomic(job.folder.pseudo_labels) as draft:
        for number, rows in enumerate(batched(_rows(job, cache, scales, differing, counts), _PROMPTS_PER_SHARD)):
            Shards(draft).append(rows, f"{number:05}")
        found = {
            "fingerprint": key,
            **{name: counts[name] for name in ("prompts", "prompts_shortened", "candidates")},
            **{f"share_{name}": counts[name] / counts["candidates"] for name in ("cut", "vetoed")},
            "scales": scales,
        }
        write_json(draft / "summary.json", found)
    job.folder.finish("pseudo_labels", key)
    return found


def _rows(
    job: Job, cache: _Cache, scales: dict[str, float], differing: dict[str, float], counts: Counter[str]
) -> Iterator[Row]:
    objectives = job.config.objectives
    for prompt, candidates in _wanted(job):
        prompt_ids, shortened = job.chat.fit_prompt(prompt.messages)
        scores = {name: table.values(candidates) for name, table in cache.scores.items()}
        row = {
            "key": prompt.key,
            "objectives": prompt.objectives,
            "held_out": prompt.held_out,
            **token_columns(cache.exchange(prompt, prompt_ids, (c.key for c in candidates))),
            "hinted": [bool(candidate.hint) for candidate in candidates],
            "base_log_probs": cache.log_probs.values(candidates),
            "scores": scores,
            "rewards": {name: [scales[name] * score for score in scores[name]] for name in objectives},
            "vetoed": [
                any(objective.violates(scores[name][number]) for name, objective in objectives.items())
                for number in range(len(candidates))
            ],
        }
        if differing:
            row["pair_weights"] = {
                name: [[chance / mean for chance in chances] for chances in chances_to_differ(scores[name])]
                for name, mean in differing.items()
            }
        counts.update(prompts=1, prompts_shortened=int(shortened), candidates=len(candidates))
        counts.update(cut=sum(row["cut"]), vetoed=sum(row["vetoed"]))
        yield row


def _scores_in_pool(job: Job, name: str, scores: _Table) -> Iterator[list[float]]:
    return (scores.values(candidates) for prompt, candidates in _wanted(job) if name in prompt.objectives)


def _unit_spread(job: Job, name: str, scores: _Table) -> float:
    """The factor that gives an objective with no labels a spread of 1 within the prompts of its pool.

    One factor serves all prompts: a factor for each would turn noise into confidence.
    """
    spread = pooled_spread(_scores_in_pool(job, name, scores))
    if spread == 0:
        raise AlignMolError(
            f"'{name}' gives all the candidates of each prompt the same score, so there is nothing to learn. "
            "Check the reward, or add a `hint` that brings out the behaviour."
        )
    return 1 / spread
