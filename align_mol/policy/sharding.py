"""The frozen model spread over the processes with FSDP2, for one that outgrows a card.

Every forward pass gathers each block's weights from all the processes, so all must make the same passes. Their work
differs, though: replies end at different steps, and rows do not divide evenly. So each pass is announced, and a process
that waits for the others makes idle passes of one token for as long as any of them announces one.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed

from align_mol.processes import Pass, Processes


def shard(model: Any, blocks: Iterable[torch.nn.Module], processes: Processes) -> None:
    """Move this process's part of `model` to its device, a block at a time. The embeddings and the head stay whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device, idling = processes.device, False
    mesh = init_device_mesh(device.type, (processes.count,))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)

    def anyone_works(works: bool) -> bool:
        votes = torch.tensor(int(works), device=device)
        distributed.all_reduce(votes)
        return bool(votes)

    def announce(*_: Any) -> None:
        if not idling:
            anyone_works(True)

    def one_token() -> None:
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)

    def keep_pace(idle_pass: Pass | None) -> None:
        nonlocal idling
        idling = True
        while anyone_works(False):
            (idle_pass or torch.no_grad()(one_token))()
        idling = False

    model.register_forward_pre_hook(announce, prepend=True)
    processes.keep_pace = keep_pace
