"""Stage 4: sample from the base and each adapter on the prompt sets, and have the judges score the replies.

All of them draw the same random numbers for a prompt, so that differences come from the adapters and less from luck.
"""

from collections.abc import Iterable, Sequence
from itertools import batched, groupby
from operator import itemgetter
from typing import Any

import torch

from align_mol.core.preferences import quality
from align_mol.core.tradeoffs import BASE
from align_mol.data.conversations import Messages
from align_mol.data.pools import Prompt
from align_mol.data.tokens import Exchange, Reply
from align_mol.job import Job
from align_mol.policy import lora, scoring
from align_mol.policy.rollouts import Rollout, roll_out
from align_mol.policy.sampling import Request
from align_mol.policy.source import adapter_version
from align_mol.rewards import kind_of
from align_mol.rewards.base import Replies, comparisons
from align_mol.storage import Row, Shards, atomic, fingerprint, read_json, write_json
from align_mol.terminal import progress

_CHUNK = 256  # replies between saves


def evaluate(job: Job, rewards: dict[str, Any], adapters: dict[str, Any]) -> list[Row]:
    """Write `evaluation/`, and return its rows. `rewards` has the summaries of all of `config.rewards`."""
    config, sets = job.config, {name: pool.prompts for name, pool in job.inputs.prompt_sets.items()}
    prompts = list({prompt.key: prompt for members in sets.values() for prompt in members}.values())
    sampling = config.sampling.temperature, config.sampling.top_p, config.evaluation.samples
    keys = {name: fingerprint(key, sampling) for name, key in _keys(job, adapters).items()}
    scorers = job.once(
        lambda: {name: _scorer_key(job, name, rewards) for name in {*config.judges.values(), *config.vetoes.values()}}
    )
    judged = {name: job.folder.shards("judged", key) for name, key in scorers.items()}
    probes = {name: store for name, store in judged.items() if config.rewards[name].kind == "probe"}
    stored = _sample(job, {name: job.folder.shards("rollouts", key) for name, key in keys.items()}, prompts, probes)
    _score(job, judged, [rows[prompt.key] for prompt in prompts for rows in stored.values()])
    rows = [
        {"prompt_set": title, "tradeoff": name, **by_key[prompt.key]}
        for title, members in sets.items()
        for name, by_key in stored.items()
        for prompt in members
    ]
    job.once(lambda: _publish(job, rows, fingerprint(keys, scorers, [prompt.key for prompt in prompts])))
    return rows


def on_test_labels(job: Job, adapters: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By adapter and objective, how well s = β · log(π / π_base) predicts the pairs in `test_labels`."""
    keys = _keys(job, adapters)
    found: dict[str, dict[str, Any]] = {}
    for objective, labels in job.inputs.test_labels.items():
        replies, pairs = comparisons(job, labels.pairs)
        pairs_key = fingerprint(labels.pairs)
        files = {
            name: job.folder.cache("test-labels", f"{fingerprint(key, pairs_key)}.json") for name, key in keys.items()
        }
        missing = job.share([name for name, file in files.items() if not file.exists()])
        with progress(f"Reading the test labels of '{objective}'", len(missing)) as advance:
            for name in missing:
                with lora.applied(job.policy.model, _factors(job, name)):
                    write_json(files[name], scoring.all_log_probs(job.policy, replies.exchanges).tolist())
                advance(1)
        job.processes.wait()
        log_probs = {name: torch.tensor(read_json(file), dtype=torch.float64) for name, file in files.items()}
        for name, values in log_probs.items():
            margins = job.config.training.beta * pairs.margins(values - log_probs[BASE])
            figures = quality(margins, margins, pairs)
            found.setdefault(name, {})[objective] = {key: figures[key] for key in ("pairs", "accuracy", "log_loss")}
    return found


def _scorer_key(job: Job, name: str, rewards: dict[str, Any]) -> str:
    """A finished run can be evaluated again after a function or a model has changed, so its version counts anew."""
    reward = job.config.rewards[name]
    return fingerprint(rewards[name]["fingerprint"], kind_of(reward).version(job, reward), job.policy_key)


def _keys(job: Job, adapters: dict[str, Any]) -> dict[str, str]:
    """A fingerprint of the base, of each trade-off's adapter and of each of other people's."""
    ours = {name: [found["training"], found["weights"]] for name, found in adapters["tradeoffs"].items()}
    theirs = {name: adapter_version(path, job.source.base) for name, path in job.config.evaluation.adapters.items()}
    return {name: fingerprint(job.policy_key, version) for name, version in {BASE: None, **ours, **theirs}.items()}


def _factors(job: Job, name: str) -> lora.Factors:
    """An adapter as it was written, less the user's own adapter, which the policy has already."""
    if name == BASE:
        return {}
    path = job.config.evaluation.adapters.get(name)
    factors = lora.factors_of(path, job.policy.model) if path else lora.read(job.folder.adapters / name)
    return lora.concatenate(factors, lora.scaled(job.policy.start, -1))


def request(job: Job, prompt: Prompt, adapter: int) -> Request:
    seeds = [int(prompt.key, 16) + number for number in range(job.config.evaluation.samples)]
    return Request(job.chat.prompt(prompt.messages), seeds, adapter)


def _sample(
    job: Job, stores: dict[str, Shards], prompts: list[Prompt], probes: dict[str, Shards]
) -> dict[str, dict[str, Row]]:
    """Each trade-off's rows by prompt, sampling those that are not stored. Probes score the new replies on the way."""
    stored = {name: store.read() for name, store in stores.items()}
    missing = job.share([(name, prompt) for name in stores for prompt in prompts if prompt.key not in stored[name]])
    size = max(_CHUNK // job.config.evaluation.samples, 1)
    with progress("Sampling replies", len(missing)) as advance:
        for chunk in batched(missing, size):
            rows: dict[str, list[Row]] = {name: [] for name, _ in chunk}
            requests = [request(job, prompt, list(rows).index(name)) for name, prompt in chunk]
            updates = [_factors(job, name) for name in rows]
            rollouts = roll_out(job.policy, job.chat, updates, requests, job.config.sampling)
            for (name, prompt), (replies, kl, _) in zip(chunk, rollouts, strict=True):
                columns = dict(zip(("replies", "ids", "cut"), zip(*replies, strict=True), strict=True))
                rows[name].append({"key": prompt.key, "messages": prompt.messages, **columns, "kl": kl})
            for name, new in rows.items():
                stores[name].append(new)
            keys = [
                fingerprint(p.key, reply.ids)
                for (_, p), found in zip(chunk, rollouts, strict=True)
                for reply in found.replies
            ]
            read = with_features(job, [prompt for _, prompt in chunk], requests, rollouts)
            for name, store in probes.items():
                _judge(job, name, store, keys, read)
            advance(len(chunk))
    job.processes.wait()
    return {name: store.read() for name, store in stores.items()}


def with_features(job: Job, prompts: list[Prompt], requests: list[Request], rollouts: list[Rollout]) -> Replies:
    parts = zip(prompts, requests, rollouts, strict=True)
    exchanges = [Exchange(prompt.messages, asked.prompt_ids, found.replies) for prompt, asked, found in parts]
    return Replies(job, exchanges, features=torch.cat([found.features for found in rollouts]))


def _judge(job: Job, name: str, store: Shards, keys: Sequence[str], replies: Replies) -> None:
    values = job.reward_model(name)(replies).tolist()
    store.append([{"key": key, "value": value} for key, value in zip(keys, values, strict=True)])


def _by_prompt(job: Job, replies: Iterable[tuple[Messages, Reply]]) -> Replies:
    groups = groupby(replies, key=itemgetter(0))
    return Replies(job, [Exchange(m, job.chat.prompt(m), [reply for _, reply in some]) for m, some in groups])


def _score(job: Job, stores: dict[str, Shards], rows: list[Row]) -> None:
    """Give each row `scores`, `violations` and `tokens`. A prompt is read once for all the trade-offs' replies."""
    known = {name: store.read() for name, store in stores.items()}
    replies = {
        fingerprint(row["key"], reply.ids): (row["messages"], reply)
        for row in rows
        for reply in map(Reply, row["replies"], row["ids"], row["cut"])
    }
    missing = job.share(
        batched((key for key in replies if any(key not in scores for scores in known.values())), _CHUNK)
    )
    with progress("Scoring replies", sum(map(len, missing))) as advance:
        for keys in missing:
            read: dict[tuple[str, ...], Replies] = {}  # probes that lack the same scores share a pass
            for name, store in stores.items():
                if lacking := tuple(key for key in keys if key not in known[name]):
                    if lacking not in read:
                        read[lacking] = _by_prompt(job, (replies[key] for key in lacking))
                    _judge(job, name, store, lacking, read[lacking])
            advance(len(keys))
    job.processes.wait()
    known = {name: store.read() for name, store in stores.items()}
    for row in rows:
        keys = tuple(fingerprint(row["key"], ids) for ids in row["ids"])
        values = {name: [scores[key]["value"] for key in keys] for name, scores in known.items()}
        row["scores"] = {objective: values[name] for objective, name in job.config.judges.items()}
        row["tokens"] = [len(ids) for ids in row.pop("ids")]
        if job.config.vetoes:
            row["violations"] = {
                objective: [job.config.rewards[name].violates(value) for value in values[name]]
                for objective, name in job.config.vetoes.items()
            }


def _publish(job: Job, rows: list[Row], key: str) -> None:
    with atomic(job.folder.evaluation) as draft:
        draft.mkdir()
        Shards(draft).append(rows, "replies")
    job.folder.finish("evaluation", key)
