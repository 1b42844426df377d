"""Stage 1: fit or load each objective's reward model, calibrate it, and test it on labels that it has not seen."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import Any

import torch

from align_mol.core.preferences import Comparisons, cross_calibrate, fit_scale, quality
from align_mol.data.pairs import is_yes_no, pair_key
from align_mol.errors import AlignMolError
from align_mol.job import Job
from align_mol.rewards import kind_of
from align_mol.rewards.base import HeldOut, Replies, as_it_is, comparisons
from align_mol.run_folder import summary
from align_mol.storage import atomic, fingerprint, write_json
from align_mol.terminal import say

_SURE = NormalDist().inv_cdf(0.95)  # standard errors by which accuracy has to pass one half


def train_rewards(job: Job) -> dict[str, Any]:
    """Each objective's summary, by name."""
    summaries = {name: _objective(job, name) for name in job.config.names}
    job.once(lambda: job.folder.finish("rewards", fingerprint([found["fingerprint"] for found in summaries.values()])))
    return summaries


def train_judges(job: Job) -> dict[str, Any]:
    """The summaries of the separate judges, by their keys in `config.rewards`."""
    return {name: _objective(job, name) for name in job.config.rewards if name not in job.config.objectives}


def _objective(job: Job, name: str) -> dict[str, Any]:
    objective, labels, tests = job.config.rewards[name], job.inputs.labels.get(name), job.inputs.test_labels.get(name)
    version = job.once(lambda: kind_of(objective).version(job, objective))
    if yes_no := _yes_no(job, name):
        version = [version, yes_no, "a kernel for each of the reply's own parts"]
    key = fingerprint(
        objective.kind, version, objective.direction, job.policy_key, job.config.seed, labels and labels.pairs
    )
    # Fitted models stay in the cache, so that going back to earlier labels costs nothing and loses nothing.
    fitted, unfinished = job.folder.cache("reward", key), job.folder.cache("fitting", key)
    if not job.once(fitted.exists):
        if labels:
            say(f"Fitting '{name}' on {len(labels.pairs)} labeled pairs.")
        with atomic(fitted, keep=job.processes.is_first) as draft:
            draft.mkdir()
            found = {
                "fingerprint": key,
                "kind": objective.kind,
                **(_fit(job, name, draft, unfinished) if labels else {}),
            }
            write_json(draft / "summary.json", found)
            if labels:
                write_json(draft / "labeled.json", [pair_key(*pair[:3]) for pair in labels.pairs])
        job.once(partial(shutil.rmtree, unfinished, ignore_errors=True))
    found = job.once(partial(_publish, fitted, job.folder.reward(name), key))
    if tests and found.get("test_fingerprint") != fingerprint(tests.pairs):
        replies, pairs = comparisons(job, tests.pairs)
        (margins,) = as_it_is(job.reward_model(name), replies, pairs, objective).margins
        found |= {
            "test": quality(margins, found["scale"] * margins, pairs),
            "test_fingerprint": fingerprint(tests.pairs),
        }
        job.once(lambda: write_json(job.folder.reward(name) / "summary.json", found))
    return {field: value for field, value in found.items() if tests or not field.startswith("test")}


def _yes_no(job: Job, name: str) -> list[bool] | None:
    """Which labeled pairs are a yes against a no, if the reward model learns from that."""
    if job.config.rewards[name].kind != "probe" or not (labels := job.inputs.labels[name]).yes_no:
        return None
    return [is_yes_no(pair) for pair in labels.pairs]


def _publish(fitted: Path, folder: Path, key: str) -> dict[str, Any]:
    if not summary(folder, key):
        with atomic(folder) as draft:
            shutil.copytree(fitted, draft)
    return summary(folder) or {}


def _fit(job: Job, name: str, folder: Path, unfinished: Path) -> dict[str, Any]:
    objective = job.config.rewards[name]
    replies, pairs = comparisons(job, job.inputs.labels[name].pairs)
    if yes_no := _yes_no(job, name):
        pairs = replace(pairs, yes_no=torch.tensor(yes_no))
    replies.unfinished = unfinished
    held_out = kind_of(objective).fit(replies, pairs, objective, folder)
    cut = [reply.cut for exchange in replies.exchanges for reply in exchange.replies]
    return {
        # A probe chooses its penalty and scale together, so its scores are calibrated already.
        "scale": 1.0 if objective.kind == "probe" else fit_scale(held_out.margins[0], held_out.pairs.target),
        "held_out": _quality(held_out),
        "length_only": _quality(_by_length(replies, held_out.pairs)),
        "share_cut": sum(cut) / len(cut),
        "yes_no": bool(yes_no),
    }


def _quality(held_out: HeldOut) -> dict[str, Any]:
    return quality(*cross_calibrate(held_out.margins, held_out.pairs), held_out.pairs)


def _by_length(replies: Replies, pairs: Comparisons) -> HeldOut:
    """A predictor that knows only the replies' lengths, and learns whether longer or shorter is better."""
    lengths = torch.tensor([len(reply.ids) for exchange in replies.exchanges for reply in exchange.replies])
    margins = pairs.margins(lengths.log())
    return HeldOut(pairs, torch.stack([margins, -margins]))


def refuse_guessing(job: Job, summaries: dict[str, Any]) -> None:
    """Stop at a reward model that cannot be told from chance, whose pseudo-labels would be noise or worse."""
    for name, found in summaries.items():
        if "held_out" not in found:
            continue
        accuracy, doubt = found["held_out"]["accuracy"], _SURE * found["held_out"]["accuracy_error"]
        if accuracy - doubt > 0.5 and found["scale"] > 0:
            continue
        if accuracy + doubt < 0.5 and found["kind"] not in ("probe", "finetune"):
            change = "Remove" if job.config.rewards[name].minimize else "If a lower score is better, set"
            remedy = f"It ranks the pairs backwards. {change} `minimize: true`."
        elif found["share_cut"] > 0.5:
            remedy = f"{found['share_cut']:.0%} of the labeled replies are cut off, so raise sampling.max_new_tokens."
        else:
            remedy = "Add labels, check that they agree with each other, or use another kind of reward model."
        raise AlignMolError(
            f"The reward model for '{name}' is no better than chance: it ranks {accuracy:.0%} of "
            f"{found['held_out']['pairs']} held-out pairs rightly, and guessing can reach {0.5 + doubt:.0%}. {remedy}"
        )
