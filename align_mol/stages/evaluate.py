"""Stage 4: sample from the base and each adapter on the prompt sets, and score the replies.

All of them draw the same random numbers for a prompt, so that differences come from the adapters and less from luck.
"""

from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from align_mol.core.estimates import mean_with_interval, win_rates
from align_mol.data.pools import Prompt
from align_mol.data.tokens import Exchange, Reply
from align_mol.job import Job
from align_mol.policy import lora
from align_mol.policy.rollouts import roll_out
from align_mol.policy.sampling import Request
from align_mol.rewards.base import Replies
from align_mol.storage import Row, Shards, atomic, fingerprint
from align_mol.terminal import progress

BASE = "base"
ALL = "all sets"
_CHUNK = 256  # replies between saves


def evaluate(job: Job, rewards: dict[str, Any], adapters: dict[str, Any]) -> dict[str, Any]:
    """Figures by prompt set, then by trade-off."""
    sets = {name: pool.prompts for name, pool in job.inputs.prompt_sets.items()}
    prompts = list({prompt.key: prompt for members in sets.values() for prompt in members}.values())
    if not prompts:
        return {}
    if len(sets) > 1:
        sets[ALL] = prompts
    sampling = job.config.sampling
    key = fingerprint(job.policy_key, sampling.temperature, sampling.top_p, job.config.evaluation.samples)
    stores = {
        name: job.folder.shards("rollouts", fingerprint(key, found and [found["training"], found["weights"]]))
        for name, found in {BASE: None, **adapters["tradeoffs"]}.items()
    }
    stored = _sample(job, stores, prompts)
    judges = {name: found["fingerprint"] for name, found in rewards.items()}
    _score(job, judges, [rows[prompt.key] for prompt in prompts for rows in stored.values()])
    key = fingerprint(key, judges, adapters["fingerprint"], [prompt.key for prompt in prompts])
    job.once(lambda: _publish(job, stored, sets, key))
    return {
        title: {
            name: figures(job, [rows[p.key] for p in members], [stored[BASE][p.key] for p in members])
            for name, rows in stored.items()
        }
        for title, members in sets.items()
    }


def _factors(job: Job, name: str) -> lora.Factors:
    """The adapter as it was written, less the user's own adapter, which the policy has already."""
    if name == BASE:
        return {}
    return lora.concatenate(lora.read(job.folder.adapters / name), lora.scaled(job.policy.start, -1))


def request(job: Job, prompt: Prompt, adapter: int) -> Request:
    seeds = [int(prompt.key, 16) + number for number in range(job.config.evaluation.samples)]
    return Request(job.chat.prompt(prompt.messages), seeds, adapter)


def _sample(job: Job, stores: dict[str, Shards], prompts: list[Prompt]) -> dict[str, dict[str, Row]]:
    """Each trade-off's rows by prompt, sampling those that are not stored."""
    stored = {name: store.read() for name, store in stores.items()}
    missing = job.share([(name, prompt) for name in stores for prompt in prompts if prompt.key not in stored[name]])
    size = max(_CHUNK // job.config.evaluation.samples, 1)
    with progress("Sampling replies", len(missing)) as advance:
        for start in range(0, len(missing), size):
            chunk = missing[start : start + size]
            rows: dict[str, list[Row]] = {name: [] for name, _ in chunk}
            requests = [request(job, prompt, list(rows).index(name)) for name, prompt in chunk]
            updates = [_factors(job, name) for name in rows]
            rollouts = roll_out(job.policy, job.chat, updates, requests, job.config.sampling)
            for (name, prompt), (replies, kl) in zip(chunk, rollouts, strict=True):
                columns = dict(zip(("replies", "ids", "cut"), zip(*replies, strict=True), strict=True))
                rows[name].append({"key": prompt.key, "messages": prompt.messages, **columns, "kl": kl})
            for name, new in rows.items():
                stores[name].append(new)
            advance(len(chunk))
    job.processes.wait_for_everyone()
    return {name: store.read() for name, store in stores.items()}


def _score(job: Job, judges: dict[str, str], rows: list[Row]) -> None:
    """Give each row its `scores` and `tokens`. A prompt is read once for the replies of all the trade-offs."""
    stores = {name: job.folder.shards("judged", key) for name, key in judges.items()}
    known = {name: store.read() for name, store in stores.items()}
    replies = {
        fingerprint(row["key"], reply.ids): (row["messages"], reply)
        for row in rows
        for reply in map(Reply, row["replies"], row["ids"], row["cut"])
    }
    missing = [key for key in replies if any(key not in scores for scores in known.values())]
    chunks = job.share([missing[start : start + _CHUNK] for start in range(0, len(missing), _CHUNK)])
    with progress("Judging replies", sum(map(len, chunks))) as advance:
        for keys in chunks:
            by_prompt = groupby((replies[key] for key in keys), key=itemgetter(0))
            batch = Replies(job, [Exchange(m, job.chat.prompt(m), [r for _, r in some]) for m, some in by_prompt])
            for name, store in stores.items():
                if any(key not in known[name] for key in keys):
                    values = zip(keys, job.reward_model(name)(batch).tolist(), strict=True)
                    store.append([{"key": key, "value": value} for key, value in values if key not in known[name]])
            advance(len(keys))
    job.processes.wait_for_everyone()
    known = {name: store.read() for name, store in stores.items()}
    for row in rows:
        keys = [fingerprint(row["key"], ids) for ids in row["ids"]]
        row["scores"] = {name: [scores[key]["value"] for key in keys] for name, scores in known.items()}
        row["tokens"] = [len(ids) for ids in row.pop("ids")]


def figures(job: Job, rows: list[Row], base_rows: list[Row]) -> dict[str, Any]:
    def column(name: str) -> Tensor:
        return torch.tensor([row[name] for row in rows], dtype=torch.float64)

    scores, wins = {}, {}
    for name, objective in job.config.objectives.items():
        ours, base = (
            torch.tensor([r["scores"][name] for r in side], dtype=torch.float64) for side in (rows, base_rows)
        )
        scores[name] = mean_with_interval(ours.mean(1))
        wins[name] = mean_with_interval(win_rates(objective.direction * ours, objective.direction * base))
    return {
        "prompts": len(rows),
        "scores": scores,
        "win_rates": wins,
        "kl": mean_with_interval(column("kl").mean(1)),
        "tokens": float(column("tokens").mean()),
        "share_cut": float(column("cut").mean()),
    }


def _publish(job: Job, stored: dict[str, dict[str, Row]], sets: dict[str, list[Prompt]], key: str) -> None:
    rows = [
        {"prompt_set": title, "tradeoff": name, **by_key[prompt.key]}
        for title in job.inputs.prompt_sets
        for name, by_key in stored.items()
        for prompt in sets[title]
    ]
    with atomic(job.folder.evaluation) as draft:
        Shards(draft).append(rows, "replies")
    job.folder.finish("evaluation", key)
