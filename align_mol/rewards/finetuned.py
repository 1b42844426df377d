"""A LoRA sequence classifier trained by TRL's RewardTrainer, for objectives with many labels."""

import math
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForSequenceClassification, set_seed

from align_mol.config import Finetune, Reward
from align_mol.core.preferences import Comparisons
from align_mol.policy.lora import wrap
from align_mol.policy.source import SAFELY, ModelSource, loading
from align_mol.rewards.base import Context, HeldOut, Replies, RewardModel
from align_mol.rewards.classifier import Classifier

_MOST_HELD_OUT = 1000  # conversations


def _backbone(context: Context, reward: Reward) -> ModelSource:
    return ModelSource.locate((reward.finetune or Finetune()).model or context.source.base)


def _untrained(context: Context, reward: Reward) -> tuple[Any, Any]:
    """The backbone with a new head, and its tokenizer."""
    source = _backbone(context, reward)
    tokenizer = source.tokenizer()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with loading(source.base):
        model = AutoModelForSequenceClassification.from_pretrained(
            source.base, num_labels=1, dtype=context.dtype, ignore_mismatched_sizes=True, **SAFELY
        )
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return model.to(context.device), tokenizer


def version(context: Context, reward: Reward) -> Any:
    return [_backbone(context, reward).version, (reward.finetune or Finetune()).model_dump(exclude={"model"})]


def fit(replies: Replies, pairs: Comparisons, reward: Reward, folder: Path) -> HeldOut:
    """Train on four fifths of the conversations, and hold out the rest to calibrate and judge the model."""
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from trl import RewardConfig

    from align_mol.rewards.reward_trainer import SoftRewardTrainer

    context, settings = replies.context, reward.finetune or Finetune()
    set_seed(context.config.seed)
    model, tokenizer = _untrained(context, reward)
    loaded = {name for name, _ in model.named_modules() if not name.startswith(model.base_model_prefix) and name}
    lora = LoraConfig(
        task_type="SEQ_CLS",
        r=settings.rank,
        lora_alpha=2 * settings.rank,
        target_modules="all-linear",
        # Every layer that may have been made anew, or loading would make it anew again.
        modules_to_save=[*sorted(name for name in loaded if "." not in name and "dropout" not in name), "pooler"],
    )
    model = get_peft_model(model, lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    ids = [inputs["input_ids"] for inputs in _classifier(context, model, tokenizer).encode(replies)]
    held = (pairs.fold == 0) & (pairs.group < 5 * _MOST_HELD_OUT)
    rows = {
        "chosen_ids": [ids[index] for index in pairs.first[~held]],
        "rejected_ids": [ids[index] for index in pairs.second[~held]],
        "margin": pairs.target[~held].tolist(),
    }
    each = math.ceil(settings.pairs_per_step / context.processes.count)
    with tempfile.TemporaryDirectory() as scratch, patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        arguments = RewardConfig(
            output_dir=scratch,
            num_train_epochs=settings.epochs,
            learning_rate=settings.learning_rate,
            per_device_train_batch_size=each,
            max_length=None,  # or TRL drops long pairs without a count
            pad_to_multiple_of=None,
            bf16=context.dtype == torch.bfloat16,
            use_cpu=context.device.type == "cpu",
            activation_checkpointing=context.device.type != "cpu",
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            seed=context.config.seed,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or one process takes a batch for every GPU that it can see
        trainer = SoftRewardTrainer(model, arguments, train_dataset=Dataset.from_dict(rows), processing_class=tokenizer)
        state_file = (replies.unfinished or Path(scratch)) / f"steps-of-{each * context.processes.count}.safetensors"
        trainer.train_on_from(state_file, context.processes)
    model.save_pretrained(folder / "adapter")
    held_out = Comparisons(*(field[held] for field in (pairs.first, pairs.second, pairs.target, pairs.group // 5)))
    scores = _scores_of(load(context, reward, folder), replies, torch.cat([held_out.first, held_out.second]))
    return HeldOut(held_out, held_out.margins(scores)[None])


def _scores_of(model: RewardModel, replies: Replies, wanted: torch.Tensor) -> torch.Tensor:
    """Scores for all replies, computed only for the prompts with a `wanted` one."""
    owner = torch.repeat_interleave(torch.tensor([len(exchange.replies) for exchange in replies.exchanges]))
    prompts = owner[wanted].unique()
    scores = torch.zeros(len(owner), dtype=torch.float64)
    scores[torch.isin(owner, prompts)] = model(Replies(replies.context, [replies.exchanges[i] for i in prompts]))
    return scores


def _classifier(context: Context, model: Any, tokenizer: Any) -> Classifier:
    # RewardTrainer passes no segment ids, so scoring must not either.
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return Classifier(context, model, tokenizer)


def load(context: Context, reward: Reward, folder: Path) -> RewardModel:
    model, tokenizer = _untrained(context, reward)
    return _classifier(context, wrap(model, folder / "adapter").eval(), tokenizer)
