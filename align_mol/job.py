"""What the stages of one run share: config, inputs, folder, processes, and models that load on first use."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from accelerate.tracking import get_available_trackers
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from align_mol.config import Config
from align_mol.data.inputs import Inputs
from align_mol.data.tokens import Chat
from align_mol.errors import AlignMolError
from align_mol.policy.kernels import choose_kernels
from align_mol.policy.model import Policy, choose_dtype
from align_mol.policy.source import ModelSource
from align_mol.processes import Processes
from align_mol.rewards import kind_of
from align_mol.rewards.base import RewardModel
from align_mol.run_folder import RunFolder
from align_mol.storage import fingerprint, remove_partial


class Job:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        choose_kernels()
        self.config, self.inputs = config, inputs
        self.folder = RunFolder(config.output_dir)
        self.processes = Processes()
        self.share, self.once = self.processes.share, self.processes.once
        if config.dtype == "4bit" and self.processes.shard_the_model:
            raise AlignMolError("dtype: 4bit does not go with FSDP. Launch with DDP, or choose another dtype.")
        if missing := set(config.training.report_to) - {tracker.value for tracker in get_available_trackers()}:
            raise AlignMolError(f"training.report_to: '{missing.pop()}' is not installed, or unknown to accelerate.")
        self.device = self.processes.device
        self.dtype = choose_dtype(config.dtype, self.device)
        self._reward_models: dict[str, RewardModel] = {}
        self._others: dict[ModelSource, Policy] = {}

    @cached_property
    def source(self) -> ModelSource:
        return ModelSource.locate(self.config.model)

    @cached_property
    def chat(self) -> Chat:
        return self.source.chat(self.config.max_prompt_tokens, self.config.sampling.max_new_tokens)

    @cached_property
    def policy(self) -> Policy:
        config, over = self.config, self.processes if self.processes.shard_the_model else None
        policy = Policy.load(self.source, self.device, self.dtype, config.batch_tokens, config.dtype == "4bit", over)
        if config.training.activation_checkpointing:
            policy.checkpoint_activations()
        return policy

    @cached_property
    def policy_key(self) -> str:
        """A fingerprint of all that decides what the base model reads and computes."""
        config = self.config
        precision = f"{self.dtype}{', 4bit' * (config.dtype == '4bit')}"
        return fingerprint(self.source.version, precision, config.max_prompt_tokens, config.sampling.max_new_tokens)

    def reward_model(self, name: str) -> RewardModel:
        if name not in self._reward_models:
            reward = self.config.rewards[name]
            self._reward_models[name] = kind_of(reward).load(self, reward, self.folder.reward(name))
        return self._reward_models[name]

    def language_model(self, source: ModelSource) -> Policy:
        """One that reward models read replies with. They share a copy."""
        if source not in self._others and source != self.source:
            self._others[source] = Policy.load(source, self.device, self.dtype, self.config.batch_tokens)
        return self._others.get(source) or self.policy

    def release_reward_models(self) -> None:
        self._others.clear()
        self._reward_models.clear()

    @contextmanager
    def opened(self, save_config: bool = True) -> Iterator["Job"]:
        """Hold the run folder against other runs."""
        with self.processes.hiding_fsdp(), ExitStack() as stack:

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
                if self.processes.shard_the_model:
                    _ = self.policy  # all load it together, even one that will get no work
                yield self
                self.processes.wait()
            except (OSError, SafetensorError) as error:
                raise AlignMolError(f"{error}. Finished work is kept in {self.folder.path}.") from error
            except (MemoryError, RuntimeError) as error:
                # torch's CPU allocator raises a plain RuntimeError.
                if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                    raise
                raise AlignMolError(
                    "Out of memory. Lower batch_tokens or set training.activation_checkpointing, or else lower "
                    "max_prompt_tokens or sampling.max_new_tokens. "
                    f"Finished work is kept in {self.folder.path}."
                ) from error
