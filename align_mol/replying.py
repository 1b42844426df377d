"""Replies from a finished run's adapters: one at a time through transformers, or a file's worth through our sampler."""

__lazy_modules__ = [
    "torch",
    "transformers",
    "align_mol.data.tokens",
    "align_mol.policy",
    "align_mol.policy.model",
    "align_mol.policy.sampling",
    "align_mol.policy.source",
]

import json
import math
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import batched, chain
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from align_mol.config import Sampling
from align_mol.data import sheets
from align_mol.data.conversations import Messages, as_given, prompt_in
from align_mol.data.tables import read_rows
from align_mol.data.tokens import Chat
from align_mol.errors import AlignMolError
from align_mol.policy import lora
from align_mol.policy.model import Policy
from align_mol.policy.sampling import Request, sample
from align_mol.policy.source import ModelSource
from align_mol.report.cards import named
from align_mol.storage import Row
from align_mol.terminal import progress, say
from align_mol.use import Adapters, load

_CHUNK = 512
_GREEDY = 1e-5  # a temperature at which the sampler takes the likeliest token


def _prepare(adapters: Adapters, max_new_tokens: int | None, temperature: float | None) -> tuple[Chat, Sampling]:
    changes = {"max_new_tokens": max_new_tokens, "temperature": temperature}
    settings = Sampling(**adapters.found["sampling"]).model_copy(
        update={k: v for k, v in changes.items() if v is not None}
    )
    source = ModelSource.locate(adapters.found["base_model"])
    return source.chat(adapters.found["max_prompt_tokens"], settings.max_new_tokens, adapters.tokenizer()), settings


class Speaker:
    """A loaded model that samples as its run did. A temperature of 0 takes the likeliest token."""

    def __init__(
        self,
        run: str | Path,
        weights: Mapping[str, float],
        max_new_tokens: int | None,
        temperature: float | None,
        seed: int | None,
    ) -> None:
        self.model, _ = load(run, weights)
        self.chat, settings = _prepare(self.model.align_mol_adapters, max_new_tokens, temperature)
        drawing = {"do_sample": True, "temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
        # Replaces the checkpoint's own settings, such as a repetition penalty.
        self.model.get_base_model().generation_config = GenerationConfig(
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=sorted(self.chat.stop_ids),
            pad_token_id=self.chat.end_of_turn,
            **(drawing if settings.temperature else {}),
        )
        if seed is not None:
            torch.manual_seed(seed)

    def reply(self, messages: Messages, streamer: Any = None) -> str:
        ids, shortened = self.chat.fit_prompt(messages)
        if shortened:
            say(f"The prompt was shortened to {len(ids)} tokens.")
        tokens = torch.tensor([ids], device=self.model.device)
        output = self.model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), streamer=streamer)
        return self.chat.sampled(output[0, len(ids) :].tolist()).text


def generate(
    run: str | Path,
    weights: Mapping[str, float],
    prompt: str | Messages,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
) -> str:
    """One reply, sampled as the run sampled. A temperature of 0 takes the likeliest token."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return Speaker(run, weights, max_new_tokens, temperature, seed).reply(messages)


def generate_all(
    run: str | Path,
    weights: Mapping[str, float],
    prompts: Any,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
) -> Iterator[Row]:
    """For each row of a file, Dataset or list, in order: its `messages`, a `response`, and whether that is `cut`."""
    adapters = Adapters.of(run)
    conversations = [prompt_in(row) for row in read_rows(Path(prompts) if isinstance(prompts, str) else prompts)]
    factors = adapters.factors(weights)
    chat, settings = _prepare(adapters, max_new_tokens, _GREEDY if temperature == 0 else temperature)
    policy, chance = Policy(adapters.base()), random.Random(seed)
    lora.attach(policy.model, factors)
    for number, chunk in enumerate(batched(conversations, _CHUNK)):
        fitted = [chat.fit_prompt(messages) for messages in chunk]
        if count := sum(shortened for _, shortened in fitted):
            say(f"{count} prompts were shortened to {chat.max_prompt_tokens} tokens.")
        with progress("Replying", len(conversations), number * _CHUNK) as advance:
            replies = sample(policy, chat, [Request(ids, [chance.getrandbits(64)]) for ids, _ in fitted], settings)
            advance(len(chunk))
        for messages, (reply,) in zip(chunk, replies, strict=True):
            yield {"messages": messages, "response": reply.text, "cut": reply.cut}


def middle(run: str | Path) -> dict[str, float]:
    """The run's trade-off that is nearest to equal weights."""
    found = Adapters.of(run).found
    weights = min(
        (tradeoff["weights"] for tradeoff in found["tradeoffs"].values()), key=lambda point: math.hypot(*point)
    )
    say(f"The weights are {(point := named(found, weights))}.")
    return point


def write(rows: Iterator[Row], out: Path | None) -> None:
    """The rows of `generate_all`. JSON Lines are written as they come, so an interruption keeps some."""
    if out and (out.exists() or out.suffix.lower() not in (".csv", ".jsonl")):
        raise AlignMolError(f"{out} {'exists already' if out.exists() else 'must end in .jsonl or .csv'}.")
    if out and out.suffix.lower() == ".csv":
        return sheets.write(out, [sheets.prompt_cells(row.pop("messages")) | row for row in rows])
    first = next(rows)  # bad input leaves no empty file behind
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8") if out else nullcontext(sys.stdout) as file:
        for row in chain([first], rows):
            print(
                json.dumps({"prompt": as_given(row.pop("messages"))} | row, ensure_ascii=not out), file=file, flush=True
            )
