"""Sampling replies. Each reply has a seed of its own, so it does not depend on what it is batched with."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, TopPLogitsWarper

from align_mol.config import Sampling
from align_mol.data.tokens import Chat, Reply
from align_mol.errors import AlignMolError
from align_mol.policy import lora
from align_mol.policy.decoding import SharedCache
from align_mol.policy.kernels import by_chunks
from align_mol.policy.model import Policy

_BLOCK = 256
_CPU_CACHE_BYTES = 2**30
_MAX_SEQUENCES = 512
_MAX_ADAPTERS = 8  # in a batch, where every token is multiplied by all of them


class Request(NamedTuple):
    prompt_ids: list[int]
    seeds: list[int]  # one for each reply
    adapter: int = 0  # an index into the updates that are sampled from


class Batch(NamedTuple):
    requests: list[int]
    replies: list[list[Reply]]
    states: Tensor  # [requests, replies, steps, hidden] what the output head read, if asked for; else no steps


def draw(logits: Tensor, uniform: Tensor, settings: Sampling) -> Tensor:
    """A token for each row of logits, by inverting the cumulative distribution at a number in [0, 1).

    The search goes to a block of the vocabulary first and then within it, so that no running sum spans the whole row.
    """

    def pick(chunk: Tensor, point: Tensor) -> Tensor:
        scores = chunk / settings.temperature
        if settings.top_p < 1:
            scores = TopPLogitsWarper(settings.top_p)(None, scores)
        chances = scores.softmax(1)
        if short := -chances.shape[1] % _BLOCK:
            chances = torch.nn.functional.pad(chances, (0, short))
        blocks = chances.unflatten(1, (-1, _BLOCK))
        block, point = _invert(blocks.sum(2), point)
        within, _ = _invert(blocks[torch.arange(len(block), device=block.device), block], point)
        return block * _BLOCK + within

    return by_chunks(pick, torch.empty_like(uniform, dtype=torch.long), logits, uniform)


def _invert(masses: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """The index in whose share of each row's total `point` falls, and how far into that share it lies."""
    ends = masses.cumsum(1)
    level = point.clamp(0, 1 - 1e-6)[:, None] * ends[:, -1:]
    index = (ends <= level).sum(1, keepdim=True)
    return index[:, 0], (1 - (ends.gather(1, index) - level) / masses.gather(1, index))[:, 0]


def sample(policy: Policy, chat: Chat, requests: Sequence[Request], settings: Sampling) -> list[list[Reply]]:
    """The replies for each request."""
    replies: dict[int, list[Reply]] = {}
    for batch in sample_batches(policy, chat, requests, settings):
        replies.update(zip(batch.requests, batch.replies, strict=True))
    return [replies[index] for index in range(len(requests))]


@torch.inference_mode()
def sample_batches(
    policy: Policy,
    chat: Chat,
    requests: Sequence[Request],
    settings: Sampling,
    updates: Sequence[lora.Factors] = ({},),
    with_states: bool = False,
) -> Iterator[Batch]:
    """Requests for different adapters share a batch, since a step takes little longer for more rows."""
    # An expert's layer sees only some of the tokens, so it cannot tell which adapter each is for.
    most = 1 if any(".experts." in name for update in updates for name in update) else _MAX_ADAPTERS
    for batch in _batches(policy, requests, settings.max_new_tokens, most):
        prompts = [requests[index].prompt_ids for index in batch]
        used, adapters = torch.tensor([requests[index].adapter for index in batch]).unique(return_inverse=True)
        drawer = _Drawer(policy, chat, [seed for index in batch for seed in requests[index].seeds], settings)
        decode = _shared if policy.can_pack(max(map(len, prompts)) + settings.max_new_tokens) else _plain
        with ExitStack() as stack:
            choose = stack.enter_context(lora.side_by_side(policy.model, [updates[index] for index in used]))
            if with_states:
                stack.enter_context(policy.model.get_output_embeddings().register_forward_pre_hook(drawer.see))
            decode(policy, prompts, drawer, adapters.to(policy.device), choose)
        rows = drawer.tokens.unflatten(0, (len(batch), -1)).tolist()
        replies = [[chat.sampled(_until_stop(ids, chat)) for ids in some] for some in rows]
        yield Batch(batch, replies, drawer.states.unflatten(0, (len(batch), len(rows[0]))))


def _until_stop(ids: list[int], chat: Chat) -> list[int]:
    return ids[: next((place + 1 for place, token in enumerate(ids) if token in chat.stop_ids), len(ids))]


def _batches(policy: Policy, requests: Sequence[Request], new_tokens: int, most: int) -> Iterator[list[int]]:
    """Requests with as many replies, by adapter and then by length, as many as fit, for at `most` so many adapters."""
    config = policy.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    memory = torch.cuda.mem_get_info(policy.device)[1] // 5 if policy.device.type == "cuda" else _CPU_CACHE_BYTES
    room = memory // (2 * len(policy.layers) * heads * head_size * policy.model.dtype.itemsize)
    order = sorted((len(r.seeds), r.adapter, len(r.prompt_ids), index) for index, r in enumerate(requests))
    for count, alike in groupby(order, key=itemgetter(0)):
        batch: list[int] = []
        widest, adapters = 0, set()
        for _, adapter, length, index in alike:
            slots = count * new_tokens + length * (1 if policy.can_pack(length + new_tokens) else count)
            widest, rows = max(widest, slots), len(batch) + 1
            adapters.add(adapter)
            if batch and (rows * widest > room or rows * count > _MAX_SEQUENCES or len(adapters) > most):
                yield batch
                batch, widest, adapters = [], slots, {adapter}
            batch.append(index)
        yield batch


class _Drawer:
    """Draws and keeps the tokens of one batch."""

    def __init__(self, policy: Policy, chat: Chat, seeds: list[int], settings: Sampling) -> None:
        numbers = np.array([np.random.default_rng(seed).random(settings.max_new_tokens) for seed in seeds])
        self.uniform = torch.tensor(numbers, dtype=torch.float32, device=policy.device)
        self.stops = torch.tensor(sorted(chat.stop_ids), device=policy.device)
        self.tokens = torch.zeros_like(self.uniform, dtype=torch.long)
        self.states = self.latest = self.uniform[:, :0, None]
        self.settings = settings

    def see(self, _head: Any, inputs: tuple[Tensor]) -> None:
        self.latest = inputs[0].flatten(0, 1)
        if not self.states.numel():
            self.states = self.latest.new_empty(*self.tokens.shape, self.latest.shape[1])

    def __call__(self, logits: Tensor, rows: Tensor | slice, step: int) -> Tensor:
        if logits[:, 0].isnan().any():
            raise AlignMolError("The model's output is NaN. Try `dtype: float32`, or a lower training.learning_rate.")
        if self.states.numel():
            self.states[rows, step] = self.latest
        self.tokens[rows, step] = tokens = draw(logits, self.uniform[rows, step], self.settings)
        return tokens


def _shared(policy: Policy, prompts: list[list[int]], drawer: _Drawer, adapters: Tensor, choose: lora.Choose) -> None:
    rows, steps = drawer.tokens.shape
    cache = SharedCache(policy, prompts, rows // len(prompts), steps, adapters, choose)
    tokens = torch.tensor([prompt[-1] for prompt in prompts], device=policy.device)[cache.row]
    running = torch.arange(rows, device=policy.device)
    for step in range(steps):
        tokens = drawer(cache.step(tokens), running, step)
        goes_on = ~torch.isin(tokens, drawer.stops)
        if not goes_on.any():
            break
        if not goes_on.all():
            tokens, running = tokens[goes_on], running[goes_on]
            cache.keep(goes_on)


def _plain(policy: Policy, prompts: list[list[int]], drawer: _Drawer, adapters: Tensor, choose: lora.Choose) -> None:
    """transformers' `generate`, led to the tokens that the drawer picks."""
    rows = [torch.tensor(prompt) for prompt in prompts for _ in range(len(drawer.tokens) // len(prompts))]
    tokens, mask = (
        pad_sequence(parts, batch_first=True, padding_side="left").to(policy.device)
        for parts in (rows, [torch.ones_like(row) for row in rows])
    )

    def pick(so_far: Tensor, logits: Tensor) -> Tensor:
        chosen = drawer(logits, slice(None), so_far.shape[1] - tokens.shape[1])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    # Replaces the checkpoint's own settings, such as a repetition penalty.
    policy.model.generation_config = GenerationConfig(
        max_new_tokens=drawer.tokens.shape[1], eos_token_id=drawer.stops.tolist(), pad_token_id=int(drawer.stops[0])
    )
    choose(adapters)
    policy.model.generate(input_ids=tokens, attention_mask=mask, logits_processor=[pick], synced_gpus=False)
