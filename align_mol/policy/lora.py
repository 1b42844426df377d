"""A LoRA update as bare factors, ΔW = B·A: applied to a model, added to another, and read or written as PEFT does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.utils.hooks import RemovableHandle

from align_mol.errors import AlignMolError
from align_mol.policy.source import find, loading
from align_mol.storage import read_json

Factors = dict[str, tuple[Tensor, Tensor]]  # A [rank, in] and B [out, rank], by the name of the layer

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def attach(model: Any, factors: Factors, gate: Callable[[], Tensor] | None = None) -> list[RemovableHandle]:
    """Add the update to the layers' outputs. Merging it into bfloat16 weights would round much of it away."""
    hooks = []
    for name, pair in factors.items():
        a, b = (factor.to(model.device, model.dtype) for factor in pair)

        def add(_layer: Any, inputs: tuple[Tensor], output: Tensor, a: Tensor = a, b: Tensor = b) -> Tensor:
            inner = linear(inputs[0].flatten(0, -2), a)
            if gate:
                inner = (inner.view(len(gate()), -1, len(a)) * gate()[:, None]).view_as(inner)
            return torch.addmm(output.flatten(0, -2), inner, b.T).view(output.shape)

        hooks.append(model.get_submodule(name).register_forward_hook(add))
    return hooks


@contextmanager
def applied(model: Any, factors: Factors, gate: Callable[[], Tensor] | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        for hook in attach(model, factors, gate):
            stack.enter_context(hook)
        yield


Choose = Callable[[Tensor], None]


@contextmanager
def side_by_side(model: Any, updates: Sequence[Factors]) -> Iterator[Choose]:
    """Apply several updates, and yield the function that says which one the next passes give to which tokens.

    It takes indices [G] into `updates`, and splits the tokens in order into G equal groups.
    """
    shapes = {name: pair for update in updates for name, pair in update.items()}
    if len(updates) == 1 or not shapes:
        with applied(model, shapes):
            yield lambda _: None
        return
    rank = max(len(a) for update in updates for a, _ in update.values())
    empty = {name: (a[:0], b[:, :0]) for name, (a, b) in shapes.items()}
    together = concatenate(*(_at_rank(empty | update, rank) for update in updates))
    gates = gate = torch.eye(len(updates), device=model.device, dtype=model.dtype).repeat_interleave(rank, 1)

    def choose(indices: Tensor) -> None:
        nonlocal gate
        gate = gates[indices]

    with applied(model, together, lambda: gate):
        yield choose


def _at_rank(factors: Factors, rank: int) -> Factors:
    return {name: (pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))) for name, (a, b) in factors.items()}


def concatenate(*updates: Factors) -> Factors:
    """The exact sum of updates. Their ranks add up."""
    names = dict.fromkeys(name for update in updates for name in update)
    pairs = {name: [update[name] for update in updates if name in update] for name in names}
    return {name: (torch.cat([a for a, _ in p]), torch.cat([b for _, b in p], 1)) for name, p in pairs.items()}


def scaled(factors: Factors, factor: float) -> Factors:
    return {name: (a, b * factor) for name, (a, b) in factors.items()}


def state_dict(factors: Factors) -> dict[str, Tensor]:
    """As PEFT names them, with one rank throughout."""
    tensors: dict[str, Tensor] = {}
    for name, (a, b) in _at_rank(factors, max(len(a) for a, _ in factors.values())).items():
        tensors |= {f"{_PREFIX}{name}.lora_A.weight": a, f"{_PREFIX}{name}.lora_B.weight": b}
    return tensors


def write(factors: Factors, folder: Path, base: str) -> None:
    """Write a plain PEFT adapter with one rank throughout and a scaling of 1."""
    from peft import LoraConfig

    tensors = state_dict(factors)
    rank = len(next(iter(tensors.values())))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(factors),
        inference_mode=True,
    )
    config.save_pretrained(folder)
    save_file({key: t.detach().cpu().contiguous() for key, t in tensors.items()}, folder / _WEIGHTS, {"format": "pt"})


def read(folder: Path) -> Factors:
    """The factors of an adapter that `write` wrote."""
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in load_file(folder / _WEIGHTS).items()}
    names = [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]
    return {name: (tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"]) for name in names}


def wrap(model: Any, adapter: str | Path) -> Any:
    """`PeftModel.from_pretrained`, for adapters on which it neither unpickles nor imports anything."""
    from peft import PeftModel

    name = str(adapter)
    config = find(name, "adapter_config.json")
    if not config or not find(name, _WEIGHTS):
        raise AlignMolError(f"'{name}' has no {_WEIGHTS}. Pickles are not loaded, so save it again with PEFT.")
    with loading(name):
        settings = read_json(config)
        # With `megatron_config`, PEFT imports the module that the file names. Other initializations (PiSSA, OLoRA,
        # LoftQ) change the base weights as they load.
        plain_start = settings.get("init_lora_weights", True) in (True, False, "gaussian", "eva", "orthogonal")
        if settings.get("peft_type") != "LORA" or settings.get("megatron_config") or not plain_start:
            raise _more_than_lora(name)
        return PeftModel.from_pretrained(model, name)


def _more_than_lora(adapter: str) -> AlignMolError:
    return AlignMolError(
        f"'{adapter}' is more than a plain LoRA on linear layers, which is all that align-mol can apply. "
        "To train from it, merge it into its base with merge_and_unload(), and give the saved folder as `model`."
    )


def factors_of(adapter: str, model: Any) -> Factors:
    """The factors of anyone's plain LoRA. PEFT works out which layers it reaches and their scalings."""
    from peft import get_peft_model_state_dict
    from peft.tuners.lora import LoraLayer
    from transformers.pytorch_utils import Conv1D

    wrapped = wrap(model, adapter)
    factors = {
        name.removeprefix(_PREFIX): (
            layer.lora_A["default"].weight.detach().float().cpu(),
            layer.lora_B["default"].weight.detach().float().cpu() * layer.scaling["default"],
        )
        for name, layer in wrapped.named_modules()
        if isinstance(layer, LoraLayer) and isinstance(layer.base_layer, (torch.nn.Linear, Conv1D))
        if not layer.lora_variant
    }
    if 2 * len(factors) != len(get_peft_model_state_dict(wrapped, save_embedding_layers=False)):
        raise _more_than_lora(adapter)
    wrapped.unload()
    return factors
