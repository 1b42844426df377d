"""For torchrun: `launched.py CONFIG STEP` runs the config, notes each step, and dies before step STEP."""

import os
import sys
from pathlib import Path

import align_mol
from align_mol import checkpoint
from align_mol.rewards import base
from align_mol.training.loop import Trainer

if __name__ == "__main__":
    config, stop_at = align_mol.load_config(sys.argv[1]), int(sys.argv[2])
    checkpoint.SECONDS_BETWEEN_SAVES, base._PIECE = 0, 25
    step, steps = Trainer.step, []

    def counted(trainer, *args):
        if len(steps) == stop_at:
            trainer.job.processes.wait()
            os._exit(0)
        held = sum(
            getattr(weight, "_local_tensor", weight).numel() for weight in trainer.job.policy.layers.parameters()
        )
        steps.append(f"{held} {trainer.job.policy.packs}\n")
        Path(sys.argv[1]).with_name(f"steps-{os.environ['RANK']}").write_text("".join(steps))
        return step(trainer, *args)

    Trainer.step = counted
    align_mol.run(config)
