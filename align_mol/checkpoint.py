"""The state of a training in one safetensors file. accelerate's `save_state` would put pickles in the run folder."""

import time
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from align_mol.processes import Processes
from align_mol.storage import atomic

SECONDS_BETWEEN_SAVES = 60


class Checkpoint:
    """Every process holds the same state, so the first saves it, and any number can go on from it."""

    def __init__(
        self, path: Path, module: torch.nn.Module, optimizer: torch.optim.Optimizer, processes: Processes
    ) -> None:
        self.path, self.module, self.optimizer, self.processes = path, module, optimizer, processes
        self.saved_at = time.monotonic()

    def save_if_due(self, step: int) -> None:
        if not self.processes.is_first or time.monotonic() - self.saved_at < SECONDS_BETWEEN_SAVES:
            return
        tensors = {f"module/{name}": tensor for name, tensor in self.module.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
        with atomic(self.path) as draft:
            save_file(tensors | {"progress/step": torch.tensor(step)}, draft)
        self.saved_at = time.monotonic()

    def restore(self) -> int:
        """Load the state if there is one, and return the number of steps done."""
        if not self.processes.once(self.path.exists):
            return 0
        parts: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in load_file(self.path).items():
            owner, _, name = key.partition("/")
            parts[owner][name] = tensor
        self.module.load_state_dict(parts.pop("module"))
        step = int(parts.pop("progress")["step"])
        states = {int(index): state for index, state in parts.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})
        return step
