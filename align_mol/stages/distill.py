"""Stage 3: train on the pseudo-labels, and write a plain PEFT adapter for each trade-off."""

import shutil
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from align_mol.core.divergences import DIVERGENCES
from align_mol.core.optimum import least_risk
from align_mol.core.risk import risks
from align_mol.core.scalarization import scalarize
from align_mol.core.tradeoffs import Weights, anchors
from align_mol.errors import AlignMolError
from align_mol.job import Job
from align_mol.policy import lora
from align_mol.policy.conditioned import ConditionedLora
from align_mol.policy.identity import weights_mark
from align_mol.run_folder import summary
from align_mol.storage import Row, Shards, atomic, fingerprint, write_json
from align_mol.terminal import progress, say
from align_mol.training.examples import Examples, StoredExamples
from align_mol.training.labeled import labeled_rows, training_pairs
from align_mol.training.loop import Trainer, keep_and_passes


def distill(job: Job, pseudo_labels: dict[str, Any]) -> dict[str, Any]:
    config = job.config
    points, conditioned = config.weights(), config.method == "conditioned"
    settings = config.training.model_dump(exclude={"method", "report_to", "data", "activation_checkpointing"})
    settings["keep"], settings["passes"] = keep_and_passes(job)
    if config.training.data != "pool":
        settings[config.training.data] = training_pairs(job)
    base_key = fingerprint(pseudo_labels["fingerprint"], settings, config.sampling.drawing, config.seed)
    every = anchors(len(config.names)), "the centre balanced with the corners"
    keys = {name: fingerprint(base_key, every if conditioned else weights) for name, weights in points.items()}
    key = fingerprint(keys, points, job.source.base)
    if found := job.once(lambda: summary(job.folder.adapters, key)):
        return found

    examples, held_out = read_examples(job)
    for name, weights in points.items():
        trained = job.folder.cache("training", keys[name])
        if not job.once(lambda: summary(trained)):  # noqa: B023 (it is called at once)
            trainer = Trainer(job, examples, held_out, None if conditioned else weights)
            _train(job, trainer, "Training every trade-off" if conditioned else f"Training {name}", trained)

    folders = {name: job.folder.cache("training", keys[name]) for name in points}
    mine = job.share(list(points))
    measured = []
    with progress("Measuring held-out risk", len(mine)) as advance:
        for name in mine:
            factors = ConditionedLora.load(folders[name] / "lora.safetensors").factors(points[name])
            measured.append((name, _held_out_risk(job, factors, held_out, points[name])))
            advance(1)
    risk = dict(job.processes.gather(measured))
    found = {
        "fingerprint": key,
        "base_model": job.source.base,
        "model_version": job.source.version,
        "base_weights": job.once(lambda: weights_mark(job.source.base)),
        "objectives": config.names,
        "method": config.method,
        "dtype": config.dtype,
        "max_prompt_tokens": config.max_prompt_tokens,
        "sampling": config.sampling.drawing,
        "training_prompts": len(examples),
        "held_out_prompts": len(held_out),
        "trainings": {keys[name]: summary(folder) for name, folder in folders.items()},
        "tradeoffs": {name: {"weights": list(points[name]), "training": keys[name], **risk[name]} for name in points},
    }
    job.once(lambda: _publish(job, found, folders))
    return found


def read_examples(job: Job) -> tuple[StoredExamples, Examples]:
    """What `training.data` says to train on, and the pool's held-out prompts."""
    data, names, held_out = job.config.training.data, job.config.names, []

    def training_rows() -> Iterator[Row]:
        yield from labeled_rows(job) if data != "pool" else ()
        for row in Shards(job.folder.pseudo_labels).rows():
            if row["held_out"]:
                held_out.append(row)
            elif data != "labels":
                yield row

    training = StoredExamples(training_rows(), names)
    if unserved := set(names) - set(training.pool_sizes):
        raise AlignMolError(f"Every prompt in the pool of '{unserved.pop()}' is held out. Give it more prompts.")
    return training, Examples.from_rows(held_out, names)


def _train(job: Job, trainer: Trainer, title: str, folder: Path) -> None:
    record = trainer.train(title, folder / "checkpoint.safetensors")

    def save() -> None:
        with atomic(folder) as draft:
            write_json(draft / "summary.json", {"fingerprint": folder.name, **record})
            trainer.adapter.save(draft / "lora.safetensors")

    job.once(save)


def _held_out_risk(job: Job, factors: lora.Factors, held_out: Examples, weights: Weights) -> dict[str, Any]:
    """The adapter's risk, and by how much it and the base exceed the least that any policy could have."""
    settings = job.config.training
    with lora.applied(job.policy.model, factors):
        scores = held_out.all_scores(job.policy, settings.beta)
    divergence, point = DIVERGENCES[settings.divergence], torch.tensor(weights, dtype=torch.float64)
    least = least_risk(held_out.targets, point, divergence, settings.scalarization)
    ours, base = (risks(values.double(), held_out.targets, divergence) for values in (scores, 0 * scores))
    risk, base_risk = (float(scalarize(settings.scalarization, point, values)) for values in (ours, base))
    return {
        "risk": risk,
        "excess_risk": risk - least,
        "base_excess_risk": base_risk - least,
        "risks": dict(zip(job.config.names, ours.tolist(), strict=True)),
    }


def _publish(job: Job, found: dict[str, Any], folders: dict[str, Path]) -> None:
    """Write `adapters/`, which is complete in itself. Earlier adapters are moved aside, never overwritten."""
    with atomic(job.folder.adapters) as draft:
        write_json(draft / "summary.json", found)
        job.chat.tokenizer.save_pretrained(draft / "tokenizer")
        if job.policy.start:
            lora.write(job.policy.start, draft / "start", job.source.base)
        for name, tradeoff in found["tradeoffs"].items():
            factors = ConditionedLora.load(folders[name] / "lora.safetensors").factors(tradeoff["weights"])
            lora.write(lora.concatenate(job.policy.start, factors), draft / name, job.source.base)
        if found["method"] == "conditioned":
            shutil.copyfile(next(iter(folders.values())) / "lora.safetensors", draft / "conditioned.safetensors")
        if job.folder.adapters.exists():
            aside = job.folder.path / "previous" / f"{datetime.now():%Y-%m-%d-%H%M%S-%f}"
            aside.mkdir(parents=True)
            outputs = *job.folder.reports, job.folder.results, job.folder.evaluation, job.folder.adapters
            for old in filter(Path.exists, outputs):
                old.rename(aside / old.name)
            say(f"The earlier adapters and their results are now in {aside}.")
    job.folder.finish("adapters", found["fingerprint"])
