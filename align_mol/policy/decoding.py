"""A preallocated key-value cache in which a prompt's candidates share one copy of the prompt.

Row p of the cache holds prompt p, then the N candidates' first tokens, then their second tokens, and so on. A mask
shows each candidate the prompt and its own tokens. Candidates that have ended no longer go through the model.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from align_mol.policy import attention
from align_mol.policy.lora import Choose
from align_mol.policy.model import Policy
from align_mol.policy.packing import PackedRow, Tree, batches


class SharedCache:
    def __init__(
        self,
        policy: Policy,
        prompts: Sequence[list[int]],
        candidates: int,
        steps: int,
        adapters: Tensor,
        choose: Choose,
    ) -> None:
        """Runs all but the last token of each prompt, which is the first token to pass to `step`.

        `adapters` [P] says what to `choose` for each prompt.
        """
        self.policy, self.candidates, self.choose = policy, candidates, choose
        self.states: dict[torch.nn.Module, list[Tensor]] = {}  # keys and values [P, slots, H_kv, D], by layer
        trunks = [Tree(prompt[:-1], []) for prompt in prompts]
        lengths = torch.tensor([len(tree.trunk) for tree in trunks], device=policy.device)
        self.used = width = int(lengths.max())
        slots = torch.arange(width + candidates * steps, device=policy.device)
        own = torch.arange(candidates, device=policy.device)
        visible = (slots < lengths[:, None, None]) | ((slots >= width) & ((slots - width) % candidates == own[:, None]))
        self.mask = torch.zeros_like(visible, dtype=policy.model.dtype).masked_fill_(~visible, -torch.inf)
        # For each candidate that is still running:
        self.row = torch.arange(len(prompts), device=policy.device).repeat_interleave(candidates)
        self.column = own.repeat(len(prompts))
        self.position, self.adapter = lengths[self.row], adapters[self.row]
        done = 0
        for adapter, count in zip(*adapters.unique_consecutive(return_counts=True), strict=True):
            choose(adapter[None])
            group = trunks[done : done + count]
            for batch in batches([tree.size for tree in group], 2 * policy.batch_tokens):
                prefill = _Prefill(group[batch], self, done + batch.start)
                if len(prefill.tokens):
                    attention.run(policy.model, prefill, prefill.tokens, prefill.positions, keep=prefill.in_branches)
            done += len(group)

    def of(self, layer: torch.nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer not in self.states:
            rows, _, slots = self.mask.shape
            self.states[layer] = [like.new_zeros(rows, slots, len(like), like.shape[2]) for like in (key, value)]
        return self.states[layer]

    def step(self, tokens: Tensor) -> Tensor:
        """The next logits [running, V], given each running candidate's latest token."""
        # Flat indices, because torch copies whole rows by one index far faster than by several.
        self.seat = self.row * self.candidates + self.column
        self.slot = self.row * self.mask.shape[2] + self.used + self.column
        self.used += self.candidates
        self.step_mask: Tensor | None = None
        self.choose(self.adapter)
        logits = attention.run(self.policy.model, self, tokens, self.position)
        self.position = self.position + 1
        return logits

    def keep(self, running: Tensor) -> None:
        """Go on with the candidates flagged in `running`. Free the rows of finished prompts once there are many."""
        self.row, self.column, self.position = self.row[running], self.column[running], self.position[running]
        self.adapter = self.adapter[running]
        rows, renumbered = self.row.unique(return_inverse=True)
        if len(rows) <= 0.7 * len(self.mask):
            self.row, self.mask = renumbered, self.mask[rows]
            for layer, states in self.states.items():
                self.states[layer] = [state[rows] for state in states]

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        stored = self.of(layer, key, value)
        for cache, states in zip(stored, (key, value), strict=True):
            cache.flatten(0, 1).index_copy_(0, self.slot, states.transpose(0, 1))
        keys, values = (cache[:, : self.used].transpose(1, 2) for cache in stored)
        # The candidates, and the query heads that share a key head, all act as queries on one row of the cache.
        (heads, _, size), rows, group = query.shape, len(keys), len(query) // len(key)
        seats = query.new_zeros(rows * self.candidates, heads, size).index_copy_(0, self.seat, query.transpose(0, 1))
        queries = seats.view(rows, self.candidates, -1, group, size).transpose(1, 2).flatten(2, 3)
        if self.step_mask is None:
            self.step_mask = self.mask[:, None, :, : self.used].repeat_interleave(group, 2)
        outputs = scaled_dot_product_attention(queries, keys, values, self.step_mask, scale=scale)
        return outputs.unflatten(2, (-1, group)).transpose(1, 2).reshape(seats.shape).index_select(0, self.seat)


class _Prefill(PackedRow):
    """A packed row of prompts that also copies its keys and values into the cache."""

    def __init__(self, trunks: Sequence[Tree], cache: SharedCache, first_row: int) -> None:
        super().__init__(trunks, cache.policy.device)
        self.cache = cache
        copies, start = [], self.prefix
        for row, tree in enumerate(trunks, first_row):
            size = tree.size - self.prefix
            sources = [*range(self.prefix), *range(start, start + size)]
            copies += [(row, slot, source) for slot, source in enumerate(sources)]
            start += size
        self.rows, self.slots, self.sources = torch.tensor(copies, device=cache.policy.device).long().view(-1, 3).T

    def attend(self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        for stored, states in zip(self.cache.of(layer, key, value), (key, value), strict=True):
            stored[self.rows, self.slots] = states.transpose(0, 1)[self.sources]
        return super().attend(layer, query, key, value, scale)
