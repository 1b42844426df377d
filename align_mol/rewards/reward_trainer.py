"""TRL's RewardTrainer with soft labels, and with checkpoints that hold no pickles."""

from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from transformers import set_seed
from trl import RewardTrainer

from align_mol.checkpoint import Checkpoint
from align_mol.errors import AlignMolError
from align_mol.processes import Processes


class SoftRewardTrainer(RewardTrainer):
    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Reads the `margin` column, which TRL's collator carries along, as a soft label."""
        scores = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        first, second = scores.float()[:, 0].chunk(2)
        if not (loss := cross_entropy(first - second, inputs["margin"])).isfinite():
            raise AlignMolError("The reward model's loss is not finite. Lower finetune.learning_rate.")
        return loss

    def train_on_from(self, state_file: Path, processes: Processes) -> None:
        trained = torch.nn.ParameterList(p for p in self.model.parameters() if p.requires_grad)
        self._checkpoint = Checkpoint(state_file, trained, self.create_optimizer(), processes)
        self._done = self._checkpoint.restore()
        self.train()

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A step that is done already leaves no gradient, so it only moves the data and the schedule on."""
        if (step := self.state.global_step) < self._done:
            return torch.zeros((), device=self.args.device)
        self._checkpoint.save_if_due(step)
        set_seed((self.args.seed + step) % 2**32)  # for any dropout that TRL does not switch off
        return super().training_step(*args, **kwargs)
