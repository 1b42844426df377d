"""A LoRA whose update depends on the trade-off: ΔW(λ) = (Σ_m b_m(λ) · B_m) · A.

Each corner of the simplex has a B, and so has its centre; b(λ) is `tradeoffs.blend`. They share A, so at any λ this is
a plain LoRA of the same rank. A separate training of one trade-off has a single B. A file of run format 1 has none for
the centre, and there b(λ) = λ.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from align_mol.core.tradeoffs import blend
from align_mol.policy.lora import Factors

if TYPE_CHECKING:
    from align_mol.policy.model import Policy


class ConditionedLora(torch.nn.Module):
    """Layers of one shape are stacked into one parameter, so that an optimizer step touches few tensors."""

    def __init__(self, layers: list[list[str]], a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.layers = layers
        self.a = torch.nn.ParameterList(a)  # each [layers, rank, in]
        self.b = torch.nn.ParameterList(b)  # each [anchors, layers, out, rank]

    @classmethod
    def create(cls, policy: "Policy", anchors: int, rank: int, top_layers: float, seed: int) -> "ConditionedLora":
        """An update of zero for every linear layer in the top share of the model's blocks."""
        from transformers.pytorch_utils import Conv1D

        blocks = policy.layers[-math.ceil(top_layers * len(policy.layers)) :]
        chosen = set(blocks.modules())
        by_shape: dict[tuple[int, int], list[str]] = defaultdict(list)
        for name, module in policy.model.named_modules():
            if module in chosen and isinstance(module, Conv1D):
                by_shape[module.nf, module.nx].append(name)
            elif module in chosen and type(module).__name__ in ("Linear", "Linear4bit"):
                by_shape[module.out_features, module.in_features].append(name)
        generator = torch.Generator().manual_seed(seed)
        a, b = [], []
        for (outputs, inputs), names in by_shape.items():
            a.append((2 * torch.rand(len(names), rank, inputs, generator=generator) - 1) / math.sqrt(inputs))
            b.append(torch.zeros(anchors, len(names), outputs, rank))
        return cls(list(by_shape.values()), a, b).to(policy.device)

    def factors(self, weights: Sequence[float], dtype: torch.dtype = torch.float32) -> Factors:
        factors: Factors = {}
        for names, a, b in zip(self.layers, self.a, self.b, strict=True):
            mixed = b[0]
            if len(b) > 1:
                mixed = torch.tensordot(b.new_tensor(blend(weights) if len(b) > len(weights) else weights), b, 1)
            factors.update(zip(names, zip(a.to(dtype).unbind(), mixed.to(dtype).unbind(), strict=True), strict=True))
        return factors

    @torch.no_grad()
    def balance_centre(self, shares: Sequence[float]) -> None:
        """Move the centre's B halfway to a mean of the corners', weighted in proportion to `shares`.

        The two err differently. The centre follows the objective that is easiest to learn, and in the corners' mean
        much of what they learned cancels while their noise does not.
        """
        for b in self.b:
            b[-1].lerp_(torch.tensordot(b.new_tensor(shares) / sum(shares), b[:-1], 1), 0.5)

    @torch.no_grad()
    def shrink(self, scales: Sequence[float]) -> None:
        """Multiply each B by its scale."""
        for b in self.b:
            b.mul_(b.new_tensor(scales).view(-1, 1, 1, 1))

    def save(self, path: Path) -> None:
        save_file(self.state_dict(), path, {"layers": json.dumps(self.layers)})

    @classmethod
    def load(cls, path: Path) -> "ConditionedLora":
        with safe_open(path, "pt") as file:
            layers = json.loads(file.metadata()["layers"])
            a, b = ([file.get_tensor(f"{factor}.{index}") for index in range(len(layers))] for factor in "ab")
        return cls(layers, a, b).requires_grad_(False)
