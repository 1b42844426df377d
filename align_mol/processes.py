"""The processes of one run, as `accelerate launch` or `torchrun` started them, and how they share work."""

import atexit
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from itertools import islice
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env, patch_environment, reduce
from torch import Tensor

from align_mol.errors import AlignMolError

Pass = Callable[[], Any]

_PATIENCE = timedelta(days=1)  # the first process may take long over a large pool; the launcher notices a dead one


class Processes:
    def __init__(self) -> None:
        if any(parse_flag_from_env(f"ACCELERATE_USE_{engine}") for engine in ("DEEPSPEED", "MEGATRON_LM")):
            raise AlignMolError("DeepSpeed and Megatron-LM are not supported. Launch with a DDP or FSDP config.")
        self._state = state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU"), timeout=_PATIENCE)
        self.count: int = state.num_processes
        self.index: int = state.process_index
        self.device = state.device
        self.is_first = self.index == 0
        self.shard_the_model = self.count > 1 and parse_flag_from_env("ACCELERATE_USE_FSDP")
        self.keep_pace: Callable[[Pass | None], None] = lambda _: None  # see policy/sharding.py
        if self.count > 1:
            atexit.register(state.destroy_process_group)

    def hiding_fsdp(self) -> AbstractContextManager[None]:
        """We shard the policy alone. If transformers saw FSDP, only one process would load a reward model's weights."""
        return patch_environment(ACCELERATE_USE_FSDP="false")

    def wait(self, idle_pass: Pass | None = None) -> None:
        self.keep_pace(idle_pass)
        self._state.wait_for_everyone()

    def own[T](self, items: Iterable[T]) -> Iterator[T]:
        return islice(items, self.index, None, self.count)

    def share[T](self, items: Iterable[T]) -> list[T]:
        """This process's part of some work. The barrier lets all see what is left to do before any starts on it."""
        mine = list(self.own(items))
        self.wait()
        return mine

    def once[T](self, action: Callable[[], T]) -> T:
        """Run `action` on the first process when all have arrived, and give each the result. It may run no model."""
        self.wait()
        result: list[Any] = [action() if self.is_first else None]
        return broadcast_object_list(result)[0] if self.count > 1 else result[0]

    def gather[T](self, items: list[T]) -> list[T]:
        self.wait()
        return list(gather_object(items))

    def sum(self, tensor: Tensor) -> Tensor:
        """Call `wait` first."""
        return reduce(tensor, "sum") if self.count > 1 else tensor
