"""A pretrained sequence classifier or reward model. It renders the messages itself, in its own vocabulary."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from align_mol.config import Reward
from align_mol.core.preferences import Comparisons
from align_mol.data.conversations import Messages
from align_mol.data.tokens import render, shorten
from align_mol.errors import AlignMolError, suggest
from align_mol.policy.model import load_weights
from align_mol.policy.packing import batches
from align_mol.policy.source import ModelSource
from align_mol.rewards.base import Context, HeldOut, Replies, RewardModel, as_it_is, checked
from align_mol.terminal import progress, say


class Classifier:
    def __init__(
        self, context: Context, model: Any, tokenizer: Any, label: Any = None, sees: str | None = None
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.config = model.config
        self.output = _output_index(self.config, label)
        is_reward_model = tokenizer.chat_template is not None or self.config.num_labels == 1
        self.sees = sees or ("conversation" if is_reward_model else "reply")
        settings = context.config
        self.limit = min(
            settings.max_prompt_tokens + 2 * settings.sampling.max_new_tokens,  # its tokens may be smaller
            tokenizer.model_max_length,
            getattr(self.config.get_text_config(), "max_position_embeddings", None) or tokenizer.model_max_length,
        )
        # Decoders score the last token that is not the config's pad token. Without one, they cannot be batched.
        self.pad = self.config.get_text_config().pad_token_id
        self.batch_tokens = 0 if self.pad is None else settings.batch_tokens or 4096

    def encode(self, replies: Replies) -> list[dict[str, list[int]]]:
        encoded = [self._fitted(messages, text) for messages, text in replies.texts()]
        if count := sum(shortened for _, shortened in encoded):
            say(f"{count} of {len(encoded)} texts were shortened to the reward model's {self.limit} tokens.")
        return [inputs for inputs, _ in encoded]

    def _fitted(self, messages: Messages, text: str) -> tuple[dict[str, list[int]], bool]:
        """The prompt gives way first. The reply loses its end only if it takes over three quarters of the limit."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        room = self.limit - self.tokenizer.num_special_tokens_to_add() if self.sees == "reply" else self.limit * 3 // 4
        if len(ids) > room:
            text = self.tokenizer.decode(ids[:room])
        if self.sees == "reply":
            return dict(self.tokenizer(text, truncation=True, max_length=self.limit)), len(ids) > room
        inputs, shortened = shorten(
            messages,
            lambda turns: self._conversation(turns, text),
            lambda inputs: len(inputs["input_ids"]) - self.limit,
        )
        return inputs, shortened or len(ids) > room

    def _conversation(self, messages: Messages, text: str) -> dict[str, list[int]]:
        if self.tokenizer.chat_template is None:
            return dict(self.tokenizer("\n\n".join(turn["content"] for turn in messages), text, verbose=False))
        whole = render(self.tokenizer, [*messages, {"role": "assistant", "content": text}], awaiting_reply=False)
        return dict(self.tokenizer(whole, add_special_tokens=False, verbose=False))

    @torch.no_grad()
    def __call__(self, replies: Replies) -> Tensor:
        encoded = self.encode(replies)
        order = sorted(range(len(encoded)), key=lambda index: len(encoded[index]["input_ids"]))
        scores = torch.empty(len(encoded))
        with progress("Scoring replies", len(encoded)) as advance:
            for batch in batches([len(encoded[index]["input_ids"]) for index in order], self.batch_tokens):
                inputs = {
                    key: pad_sequence(
                        [torch.tensor(encoded[index][key]) for index in order[batch]],
                        batch_first=True,
                        padding_value=(self.pad or 0) if key == "input_ids" else 0,
                    ).to(self.model.device)
                    for key in encoded[0]
                }
                scores[order[batch]] = self._log_odds(self.model(**inputs).logits.float()).cpu()
                advance(len(order[batch]))
        return checked(scores, replies, "The reward model")

    def _log_odds(self, logits: Tensor) -> Tensor:
        """The chosen label against all the others, or its own logit where the outputs do not compete."""
        if logits.shape[1] == 1 or self.config.problem_type in ("multi_label_classification", "regression"):
            return logits[:, self.output]
        others = [index for index in range(logits.shape[1]) if index != self.output]
        return logits[:, self.output] - logits[:, others].logsumexp(1)


def _output_index(config: Any, label: str | int | None) -> int:
    names = {name: index for index, name in config.id2label.items()}
    if label is None and len(names) == 1:
        return 0
    if isinstance(label, int) and label in config.id2label:
        return label
    if label not in names:
        raise AlignMolError(
            f"Set `label` to the output of {config.name_or_path} to score. {suggest(str(label), names)}"
        )
    return names[label]


def version(context: Context, reward: Reward) -> Any:
    return [ModelSource.locate(str(reward.reward_model)).version, reward.label, reward.sees]


def fit(replies: Replies, pairs: Comparisons, reward: Reward, folder: Path) -> HeldOut:
    return as_it_is(load(replies.context, reward, folder), replies, pairs, reward)


def load(context: Context, reward: Reward, folder: Path) -> RewardModel:
    source = ModelSource.locate(str(reward.reward_model))
    if source.adapter:
        raise AlignMolError(f"'{source.adapter}' is an adapter. Merge it, and give the saved folder as `reward_model`.")
    model = load_weights(AutoModelForSequenceClassification, source.base, context.device, context.dtype)
    return Classifier(context, model, source.tokenizer(), reward.label, reward.sees)
