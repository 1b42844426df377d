"""The frozen language model, and one forward pass over trees of tokens: packed where that is exact, else plain."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from align_mol.errors import AlignMolError
from align_mol.policy import attention, lora
from align_mol.policy.kernels import has_cpu_bfloat16, prepack
from align_mol.policy.packing import PackedRow, Tree
from align_mol.policy.sharding import shard
from align_mol.policy.source import SAFELY, ModelSource, loading
from align_mol.processes import Processes
from align_mol.terminal import say


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """bfloat16 where the device has instructions for it. Elsewhere it is emulated, far slower than float32."""
    if setting in ("auto", "4bit"):
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = device.type == "cpu" and has_cpu_bfloat16()
        return torch.bfloat16 if native else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[setting]


def load_weights(kind: Any, name: str, device: torch.device, dtype: torch.dtype, four_bit: bool = False) -> Any:
    """A model from safetensors files. transformers would fill missing weights with random numbers; this refuses."""
    options = {"quantization_config": _nf4(dtype), "device_map": {"": device}} if four_bit else {}
    with loading(name):
        model, found = kind.from_pretrained(name, dtype=dtype, output_loading_info=True, **options, **SAFELY)
    if missing := sorted(found["missing_keys"]):
        raise AlignMolError(f"'{name}' is no trained {type(model).__name__}: it lacks {', '.join(missing[:3])}.")
    for layer in model.modules() if four_bit else ():
        if type(layer).__name__ == "Linear4bit":
            layer.support_avx512bf16_for_cpu = False  # or it moves to a layout whose product has no backward pass
    return model.to(device).eval()


def _nf4(dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    if not find_spec("bitsandbytes"):
        raise AlignMolError("dtype: 4bit needs bitsandbytes. Run `pip install bitsandbytes`.")
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _blocks(model: Any) -> torch.nn.ModuleList:
    depth = model.config.get_text_config().num_hidden_layers
    return next(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


class _EnoughError(Exception):
    """Ends a forward pass early."""


class Policy:
    def __init__(self, model: Any, batch_tokens: int | None = None, sharded_over: Processes | None = None) -> None:
        self.model = model.eval().requires_grad_(False)
        self.config, self.layers = model.config.get_text_config(), _blocks(model)
        self.is_sharded = sharded_over is not None
        if sharded_over:
            shard(model, self.layers, sharded_over)
        else:
            prepack(model)
        self.device: torch.device = model.device
        self.batch_tokens = batch_tokens or (1024 if self.device.type == "cpu" else 4096)
        self.start: lora.Factors = {}  # the user's own adapter, which counts as part of the base
        self.packs = self._packing_is_exact()
        if not self.packs:
            say(f"{type(model).__name__} cannot share a prompt between candidates, so each gets a row. This is slower.")

    @classmethod
    def load(
        cls,
        source: ModelSource,
        device: torch.device,
        dtype: torch.dtype,
        batch_tokens: int | None,
        four_bit: bool = False,
        sharded_over: Processes | None = None,
    ) -> "Policy":
        home = torch.device("cpu") if sharded_over else device
        policy = cls(load_weights(AutoModelForCausalLM, source.base, home, dtype, four_bit), batch_tokens, sharded_over)
        if source.adapter:
            policy.start = lora.factors_of(source.adapter, policy.model)
            lora.attach(policy.model, policy.start)
        return policy

    def checkpoint_activations(self) -> None:
        """Keep only each block's input for the backward pass. transformers' own switch needs dropout to be on."""
        for layer in self.layers:
            layer.forward = partial(_recomputed, layer.forward)

    def can_pack(self, length: int) -> bool:
        """Packed attention knows no windows, so it serves sequences that fit in the model's window."""
        windows = (
            getattr(self.config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")
        )
        return self.packs and all(length <= window for window in windows if window)

    def forward(
        self, trees: Sequence[Tree], layers: Sequence[int] = (), head: bool = True
    ) -> tuple[Tensor, list[Tensor]]:
        """Logits [T, V] and the outputs [T, hidden] of some `layers`, for the branches' tokens in order.

        Without `head` the logits are not to be read: the pass ends after the last of `layers`, unless other processes
        need its share of the later blocks.
        """
        outputs: list[Tensor] = []

        def record(_layer: Any, _inputs: Any, output: Any) -> None:
            outputs.append((output[0] if isinstance(output, tuple) else output).flatten(0, 1))
            if not head and len(outputs) == len(layers) and not self.is_sharded:
                raise _EnoughError

        prepare = self._packed if self.can_pack(max(tree.depth for tree in trees)) else self._plain
        (run, in_branches), logits = prepare(trees), torch.empty(0)
        with ExitStack() as stack, suppress(_EnoughError):
            for index in layers:
                stack.enter_context(self.layers[index].register_forward_hook(record))
            logits = run()
        return logits, [output[in_branches] for output in outputs]

    def logits_of(self, states: Tensor) -> Tensor:
        """Logits [T, V] from inputs [T, hidden] of the head, by way of the model's own code, which may cap them."""
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda *_: states[None]):
            return self.model(input_ids=states.new_zeros(1, 1, dtype=torch.long), use_cache=False).logits[0]

    def _packed(self, trees: Sequence[Tree]) -> tuple[Callable[[], Tensor], Tensor]:
        row = PackedRow(trees, self.device)
        return lambda: attention.run(self.model, row, row.tokens, row.positions, row.in_branches), row.in_branches

    def _plain(self, trees: Sequence[Tree]) -> tuple[Callable[[], Tensor], Tensor]:
        """A row for each branch. Padding is on the right, where a causal model cannot see it."""
        rows = [(tree.trunk, branch) for tree in trees for branch in tree.branches]
        tokens = pad_sequence([torch.tensor(trunk + branch) for trunk, branch in rows], batch_first=True)
        flags = [torch.arange(len(trunk) + len(branch)) >= len(trunk) for trunk, branch in rows]
        keep = pad_sequence(flags, batch_first=True).to(self.device)
        inputs = {"input_ids": tokens.to(self.device), "logits_to_keep": keep, "use_cache": False}
        return lambda: self.model(**inputs).logits, keep.flatten().nonzero()[:, 0]

    @torch.no_grad()
    def _packing_is_exact(self) -> bool:
        """Try both paths. It takes a second branch and a second tree to show state that leaks along the row."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if self.config._attn_implementation not in ("sdpa", attention.NAME) or not self.model.is_backend_compatible():
            return False
        if not kinds <= {"full_attention", "sliding_attention", "chunked_attention"}:
            return False
        trees = [Tree([5, 6], [[7, 8], [9, 10]]), Tree([5, 11], [[12, 13], [14]])]
        plain = self._plain(trees)[0]().float()
        attention.install(self.model)
        packed = self._packed(trees)[0]().float()
        error = (packed - plain).std(1) / plain.std(1)
        return bool(error.max() < (1e-3 if self.model.dtype == torch.float32 else 0.15))
