"""Stage 2: get candidates for the pool's prompts, and score each with the base model and every reward model.

Candidates and scores are cached one by one, so a larger pool, more candidates or another objective computes only
what is new. The stage then joins them into `pseudo_labels/`, one row a prompt, which is all that distillation reads.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from align_mol.core.risk import pooled_spread
from align_mol.data.candidates import Candidate, candidates_for
from align_mol.data.pools import Prompt
from align_mol.data.tokens import Exchange, Reply
from align_mol.errors import AlignMolError
from align_mol.job import Job
from align_mol.policy.sampling import Request, sample
from align_mol.rewards.base import Replies
from align_mol.run_folder import summary
from align_mol.storage import Row, Shards, Table, atomic, fingerprint, write_json
from align_mol.terminal import progress

_PROMPTS_PER_SHARD = 4096
_CHUNK_BATCHES = 16  # work is stored after this many batches' worth of reply tokens

Wanted = tuple[Prompt, list[Candidate]]


def pseudo_label(job: Job, rewards: dict[str, Any]) -> dict[str, Any]:
    config = job.config
    prompts = [prompt for prompt in job.inputs.pool.prompts if prompt.held_out or config.training.data != "labels"]
    wanted = [(prompt, candidates_for(prompt, config)) for prompt in prompts]
    key = fingerprint(
        job.policy_key,
        [(name, rewards[name]["fingerprint"], objective.veto) for name, objective in config.objectives.items()],
        [(prompt.objectives, prompt.held_out, [c.key for c in candidates]) for prompt, candidates in wanted],
    )
    if found := job.once(lambda: summary(job.folder.pseudo_labels, key)):
        return found
    cache = _Cache(job, rewards)
    missing = job.share([item for item in wanted if not all(cache.is_complete(c.key) for c in item[1])])
    budget = _CHUNK_BATCHES * (config.batch_tokens or (1024 if job.device.type == "cpu" else 16384))
    size = max(budget // (config.sampling.candidates * config.sampling.max_new_tokens), 16)
    with progress("Sampling and scoring prompts", len(missing)) as advance:
        for start in range(0, len(missing), size):
            chunk = missing[start : start + size]
            _gather_candidates(job, cache, chunk)
            advance(len(chunk) // 2)
            _score(job, cache, chunk)
            advance(len(chunk) - len(chunk) // 2)
    return job.once(lambda: _join(job, _Cache(job, rewards), wanted, rewards, key))


class _Cache:
    def __init__(self, job: Job, rewards: dict[str, Any]) -> None:
        self.candidates = Table(job.folder.shards("candidates", job.policy_key))
        self.log_probs = Table(job.folder.shards("log-probs", job.policy_key))
        self.scores = {
            name: Table(job.folder.shards("scores", found["fingerprint"])) for name, found in rewards.items()
        }

    def is_complete(self, key: str) -> bool:
        return all(key in table.rows for table in (self.candidates, self.log_probs, *self.scores.values()))

    def reply(self, key: str) -> Reply:
        return Reply(*(self.candidates.rows[key][field] for field in Reply._fields))


def _gather_candidates(job: Job, cache: _Cache, chunk: Sequence[Wanted]) -> None:
    replies: dict[str, Reply] = {}
    requests, keys = [], []
    for prompt, candidates in chunk:
        new = [candidate for candidate in candidates if candidate.key not in cache.candidates.rows]
        replies |= {candidate.key: job.chat.written(candidate.text) for candidate in new if candidate.text is not None}
        for hint, alike in groupby((c for c in new if c.text is None), key=lambda candidate: candidate.hint):
            keys.append([candidate.key for candidate in alike])
            requests.append(Request(job.chat.prompt(prompt.messages, hint), [int(key, 16) for key in keys[-1]]))
    if requests:
        for names, sampled in zip(keys, sample(job.policy, job.chat, requests, job.config.sampling), strict=True):
            replies.update(zip(names, sampled, strict=True))
    cache.candidates.add([{"key": key, **reply._asdict()} for key, reply in replies.items()])


def _score(job: Job, cache: _Cache, chunk: Sequence[Wanted]) -> None:
    """Score, without any hint, the candidates that lack a score. One pass serves the base and all the probes."""
    lacking = [(prompt, [c.key for c in candidates if not cache.is_complete(c.key)]) for prompt, candidates in chunk]
    keys = [key for _, some in lacking for key in some]
    exchanges = [
        Exchange(prompt.messages, job.chat.prompt(prompt.messages), [cache.reply(key) for key in some])
        for prompt, some in lacking
    ]
    replies = Replies(job, exchanges, with_log_probs=any(key not in cache.log_probs.rows for key in keys))

    def store(table: Table, values: torch.Tensor) -> None:
        table.add([{"key": k, "value": v} for k, v in zip(keys, values.tolist(), strict=True) if k not in table.rows])

    if replies.with_log_probs:
        store(cache.log_probs, replies.reading[1])
    for name, table in cache.scores.items():
        if any(key not in table.rows for key in keys):
            store(table, job.reward_model(name)(replies))


def _join(job: Job, cache: _Cache, wanted: list[Wanted], rewards: dict[str, Any], key: str) -> dict[str, Any]:
    objectives = job.config.objectives
    keys = [[candidate.key for candidate in candidates] for _, candidates in wanted]
    scores = {name: [[table.rows[k]["value"] for k in some] for some in keys] for name, table in cache.scores.items()}
    scales = {
        name: objective.direction * (rewards[name].get("scale") or _unit_spread(name, scores[name], wanted))
        for name, objective in objectives.items()
    }
    rows: list[Row] = []
    shortened = 0
    for index, (prompt, candidates) in enumerate(wanted):
        replies = [cache.reply(key) for key in keys[index]]
        prompt_ids, lost_text = job.chat.fit_prompt(prompt.messages)
        shortened += lost_text
        rows.append(
            {
                "key": prompt.key,
                "messages": prompt.messages,
                "objectives": prompt.objectives,
                "held_out": prompt.held_out,
                "prompt_ids": prompt_ids,
                "candidates": [reply.text for reply in replies],
                "candidate_ids": [reply.ids for reply in replies],
                "cut": [reply.cut for reply in replies],
                "hinted": [bool(candidate.hint) for candidate in candidates],
                "base_log_probs": [cache.log_probs.rows[key]["value"] for key in keys[index]],
                "scores": {name: scores[name][index] for name in objectives},
                "rewards": {name: [scales[name] * score for score in scores[name][index]] for name in objectives},
                "vetoed": [
                    any(objective.violates(scores[name][index][number]) for name, objective in objectives.items())
                    for number in range(len(replies))
                ],
            }
        )
    total = sum(map(len, keys))
    found = {
        "fingerprint": key,
        "prompts": len(rows),
        "prompts_shortened": shortened,
        "candidates": total,
        "share_cut": sum(sum(row["cut"]) for row in rows) / total,
        "share_vetoed": sum(sum(row["vetoed"]) for row in rows) / total,
        "scales": scales,
    }
    with atomic(job.folder.pseudo_labels) as draft:
        for start in range(0, len(rows), _PROMPTS_PER_SHARD):
            Shards(draft).append(rows[start : start + _PROMPTS_PER_SHARD], f"{start // _PROMPTS_PER_SHARD:05}")
        write_json(draft / "summary.json", found)
    job.folder.finish("pseudo_labels", key)
    return found


def _unit_spread(name: str, scores: list[list[float]], wanted: list[Wanted]) -> float:
    """The factor that gives an objective with no labels a spread of 1 within the prompts of its pool.

    One factor serves all prompts: a factor for each would turn noise into confidence.
    """
    rows = [
        torch.tensor(values, dtype=torch.float64)
        for values, (prompt, _) in zip(scores, wanted, strict=True)
        if name in prompt.objectives
    ]
    present = pad_sequence([torch.ones(len(row), dtype=torch.bool) for row in rows], batch_first=True)
    spread = pooled_spread(pad_sequence(rows, batch_first=True), present)
    if spread == 0:
        raise AlignMolError(
            f"'{name}' gives all the candidates of each prompt the same score, so there is nothing to learn. "
            "Check the reward, or add a `hint` that brings out the behaviour."
        )
    return 1 / spread
