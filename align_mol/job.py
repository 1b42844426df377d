"""What the stages of one run share: config, inputs, folder, processes, and models that load on first use."""

import atexit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.tracking import get_available_trackers
from accelerate.utils import broadcast_object_list, parse_flag_from_env
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from align_mol.config import Config
from align_mol.data.inputs import Inputs
from align_mol.data.tokens import Chat
from align_mol.errors import AlignMolError
from align_mol.policy.model import Policy, choose_dtype
from align_mol.policy.source import ModelSource
from align_mol.rewards import kind_of
from align_mol.rewards.base import RewardModel
from align_mol.run_folder import RunFolder
from align_mol.storage import fingerprint, remove_partial

T = TypeVar("T")


class Job:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        self.config, self.inputs = config, inputs
        self.folder = RunFolder(config.output_dir)
        self.processes = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU"))
        if self.processes.num_processes > 1:
            atexit.register(self.processes.destroy_process_group)
        if missing := set(config.training.report_to) - {tracker.value for tracker in get_available_trackers()}:
            raise AlignMolError(f"training.report_to: '{missing.pop()}' is not installed, or unknown to accelerate.")
        self.device = self.processes.device
        self.dtype = choose_dtype(config.dtype, self.device)
        self._reward_models: dict[str, RewardModel] = {}

    @cached_property
    def source(self) -> ModelSource:
        return ModelSource.locate(self.config.model)

    @cached_property
    def chat(self) -> Chat:
        return self.source.chat(self.config.max_prompt_tokens, self.config.sampling.max_new_tokens)

    @cached_property
    def policy(self) -> Policy:
        return Policy.load(self.source, self.device, self.dtype, self.config.batch_tokens)

    @cached_property
    def policy_key(self) -> str:
        """A fingerprint of all that decides what the base model reads and computes."""
        config = self.config
        return fingerprint(
            self.source.version, str(self.dtype), config.max_prompt_tokens, config.sampling.max_new_tokens
        )

    def reward_model(self, name: str) -> RewardModel:
        if name not in self._reward_models:
            reward = self.config.rewards[name]
            self._reward_models[name] = kind_of(reward).load(self, reward, self.folder.reward(name))
        return self._reward_models[name]

    def release_reward_models(self) -> None:
        self._reward_models.clear()

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of some work. The barrier lets all see what is left to do before any starts on it."""
        self.processes.wait_for_everyone()
        return items[self.processes.process_index :: self.processes.num_processes]

    def once(self, action: Callable[[], T]) -> T:
        """Run `action` on the first process when all have arrived, and give each the result."""
        self.processes.wait_for_everyone()
        result: list[Any] = [action() if self.processes.is_main_process else None]
        return broadcast_object_list(result)[0] if self.processes.num_processes > 1 else result[0]

    @contextmanager
    def opened(self, save_config: bool = True) -> Iterator["Job"]:
        """Hold the run folder against other runs."""
        with ExitStack() as stack:

            def take() -> None:
                self.folder.claim()
                stack.enter_context(FileLock(self.folder.path / ".lock", blocking=False))
                remove_partial(self.folder.path)
                if save_config:
                    self.folder.save_config(self.config)

            try:
                self.once(take)
            except Timeout:
                raise AlignMolError(f"Another run is using {self.folder.path}. Wait, or set output_dir.") from None
            try:
                yield self
            except (OSError, SafetensorError) as error:
                raise AlignMolError(f"{error}. Finished work is kept in {self.folder.path}.") from error
            except (MemoryError, RuntimeError) as error:
                # torch's CPU allocator raises a plain RuntimeError.
                if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                    raise
                raise AlignMolError(
                    "Out of memory. Lower batch_tokens, or else max_prompt_tokens or sampling.max_new_tokens. "
                    f"Finished work is kept in {self.folder.path}."
                ) from error
