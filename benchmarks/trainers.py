"""The trainings under comparison, from stored pseudo-labels to PEFT folders on disk.

The clock starts once the base model is loaded, and neither side evaluates. Both adapt the same layers at the same rank.
"""

import math
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import FusedCausalLMOutput

from align_mol import Config
from align_mol.core.risk import margins
from align_mol.core.tradeoffs import Weights, label
from align_mol.pipeline import open_job
from align_mol.policy import lora
from align_mol.policy.kernels import token_log_probs
from align_mol.stages.distill import read_examples
from align_mol.training.examples import Examples
from align_mol.training.loop import Trainer
from benchmarks.harness import DEVICE, DTYPE, in_memory, now


def ours(config: Config, points: list[Weights], conditioned: bool, out: Path) -> dict[str, Any]:
    with open_job(config) as job, tempfile.TemporaryDirectory() as scratch:
        _ = job.policy
        start = now()
        examples, held_out = read_examples(job)
        for group in [points] if conditioned else [[point] for point in points]:
            trainer = Trainer(job, examples, held_out, None if conditioned else group[0])
            trainer.train("Training", Path(scratch) / f"{group[0]}")
            for point in group:
                lora.write(trainer.adapter.factors(point), out / label(point, config.names), config.model)
        return {"seconds": now() - start}


class Dpo(NamedTuple):
    """The settings of TRL that the benchmark sweeps."""

    pairs_per_prompt: int  # 1 is best against worst; 2 adds second against third, and so reads four candidates
    pairs_per_step: int
    learning_rate: float
    beta: float = 0.1
    autocast: bool = True
    lean_head: bool = False  # not a setting of TRL: see `_give_lean_head`


def hard_pairs(examples: Examples, weights: Weights, count: int) -> list[dict[str, Any]]:
    """Candidates ranked by their λ-weighted chance of beating the others, and paired from the outside in."""
    chances = margins(examples.targets.rewards).sigmoid().sum(3)
    ranks = (torch.tensor(weights)[:, None] * chances).sum(1).argsort(1, descending=True).tolist()
    rows = []
    for exchange, order, base in zip(examples.exchanges, ranks, examples.base_log_probs.tolist(), strict=True):
        for better, worse in zip(order[:count], order[::-1], strict=False):
            chosen, rejected = exchange.replies[better].ids, exchange.replies[worse].ids
            rows.append(
                {
                    "prompt_ids": exchange.prompt_ids,
                    "chosen_ids": chosen,
                    "rejected_ids": rejected,
                    "ref_chosen_logps": base[better],
                    "ref_rejected_logps": base[worse],
                    "length": len(exchange.prompt_ids) + max(len(chosen), len(rejected)),
                }
            )
    return rows


class Prepared(DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset

    _precompute_ref_logps = _prepare_dataset


def trl(config: Config, weights: Weights, settings: Dpo, out: Path) -> dict[str, Any]:
    """One pass of DPOTrainer. It gets our token ids and base log-probabilities, so it spends no time on either."""
    with open_job(config) as job:
        examples, _ = in_memory(job)
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=DTYPE).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    training, depth = config.training, model.config.num_hidden_layers
    adapter = LoraConfig(
        task_type="CAUSAL_LM",
        r=training.rank,
        lora_alpha=training.rank,
        target_modules=[f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")],
        layers_to_transform=list(range(depth - math.ceil(training.top_layers * depth), depth)),
    )
    with suppress(ImportError):
        import bitsandbytes  # noqa: F401 (or PEFT would import it on TRL's time)
    start = now()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = DPOConfig(
            scratch,
            beta=settings.beta,
            learning_rate=settings.learning_rate,
            warmup_steps=0.1,
            num_train_epochs=1,
            per_device_train_batch_size=settings.pairs_per_step,
            precompute_ref_log_probs=True,
            activation_checkpointing=False,
            bf16=settings.autocast and torch.bfloat16 == DTYPE,
            use_cpu=DEVICE.type == "cpu",
            train_sampling_strategy="group_by_length",
            remove_unused_columns=False,
            pad_to_multiple_of=None,
            max_length=None,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
            seed=config.seed,
        )
        dataset = Dataset.from_list(hard_pairs(examples, weights, settings.pairs_per_prompt))
        trainer = Prepared(
            model, args=arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=adapter
        )
        if settings.lean_head:
            _give_lean_head(model)
        trainer.train()
    trainer.model.save_pretrained(out / label(weights, config.names))
    return {"seconds": now() - start}


def _give_lean_head(model: Any) -> None:
    """Put our output head in place of TRL's, to show how much of a ratio is particular to CPUs.

    On a GPU, TRL's head is a Triton kernel that sees only reply tokens. On a CPU it falls back to float32 products
    over every position.
    """

    def forward(input_ids: Any, attention_mask: Any, labels: Any, **_: Any) -> Any:
        replies = labels[:, 1:] != -100
        keep = torch.nn.functional.pad(replies, (0, 1))
        logits = type(model).forward(model, input_ids, attention_mask, logits_to_keep=keep, use_cache=False).logits
        unused = torch.zeros_like(replies, dtype=torch.float32)
        log_probs = unused.masked_scatter(replies, token_log_probs(logits, labels[:, 1:][replies]))
        return FusedCausalLMOutput(log_probs=log_probs, entropy=unused, mean_logits=unused, is_top1=unused.bool())

    model.forward = forward


def soups(config: Config, corners: list[Path], points: list[Weights], out: Path) -> dict[str, Any]:
    """Rewarded Soups: the exact weighted sum of the adapters that were trained on one objective each."""
    start = now()
    updates = [lora.read(folder) for folder in corners]
    for point in points:
        parts = [lora.scaled(update, weight) for update, weight in zip(updates, point, strict=True) if weight]
        lora.write(lora.concatenate(*parts), out / label(point, config.names), config.model)
    return {"seconds": now() - start}
