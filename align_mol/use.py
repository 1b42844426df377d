"""Exporting and loading a finished run's adapters. This needs only `adapters/`, and executes nothing from the run."""

__lazy_modules__ = [
    "peft",
    "torch",
    "transformers",
    "align_mol.policy",
    "align_mol.policy.conditioned",
    "align_mol.policy.identity",
    "align_mol.policy.kernels",
    "align_mol.policy.model",
    "align_mol.policy.source",
]

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from peft import set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from align_mol.core.tradeoffs import Weights, label, normalize
from align_mol.errors import AlignMolError
from align_mol.policy import lora
from align_mol.policy.conditioned import ConditionedLora
from align_mol.policy.identity import require_same_weights
from align_mol.policy.kernels import choose_kernels
from align_mol.policy.model import choose_dtype, load_weights
from align_mol.policy.source import find
from align_mol.report.cards import card
from align_mol.run_folder import RunFolder
from align_mol.storage import atomic, read_json

_MERGED_DTYPES = "float32", "float16", "bfloat16"


@dataclass(frozen=True)
class Adapters:
    folder: RunFolder
    found: dict[str, Any]  # their summary

    @classmethod
    def of(cls, run: str | Path) -> Self:
        folder = RunFolder.at(run)
        return cls(folder, folder.finished(folder.adapters))

    def locate(self, weights: Mapping[str, float]) -> tuple[Weights, Path | None]:
        """The weights as a point, and its adapter's folder if the run wrote one."""
        point = normalize(weights, self.found["objectives"])
        if (name := label(point, self.found["objectives"])) in self.found["tradeoffs"]:
            return point, self.folder.adapters / name
        if self.found["method"] != "conditioned":
            raise AlignMolError(
                f"This run trained each trade-off separately, and has: {', '.join(self.found['tradeoffs'])}. "
                "Add yours to `tradeoffs`, or set `training.method: conditioned` to get any weights."
            )
        return point, None

    def factors(self, weights: Mapping[str, float]) -> lora.Factors:
        point, stored = self.locate(weights)
        if stored:
            return lora.read(stored)
        home = self.folder.adapters
        start = lora.read(home / "start") if (home / "start").exists() else {}
        return lora.concatenate(start, ConditionedLora.load(home / "conditioned.safetensors").factors(point))

    def write(self, weights: Mapping[str, float], out: Path) -> None:
        if stored := self.locate(weights)[1]:
            shutil.copytree(stored, out)
        else:
            lora.write(self.factors(weights), out, self.found["base_model"])

    def base(self, device: Any = None, dtype: str | None = None) -> Any:
        choose_kernels()
        place: torch.device = torch.device(
            device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        )
        name, dtype = self.found["base_model"], dtype or self.found["dtype"]
        if find(name, "adapter_config.json"):  # transformers would hand it to PEFT unchecked
            raise AlignMolError(f"This run's base model, {name}, is now an adapter. Put the whole model back there.")
        model = load_weights(AutoModelForCausalLM, name, place, choose_dtype(dtype, place), dtype == "4bit")
        require_same_weights(name, self.found)
        return model

    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.folder.adapters / "tokenizer", trust_remote_code=False)


def export(
    run: str | Path, weights: Mapping[str, float], out: str | Path, merge: bool = False, dtype: str | None = None
) -> Path:
    """Write the adapter for these weights to the new folder `out`: a plain PEFT LoRA, or a whole model if `merge`.

    A merged model is float32 by default, because bfloat16 weights are too coarse to hold a small update.
    """
    adapters, out = Adapters.of(run), Path(out).expanduser().resolve()
    point, _ = adapters.locate(weights)
    if out.is_file() or any(out.glob("*")):
        raise AlignMolError(f"{out} is not empty. Choose a new folder.")
    if dtype and (not merge or dtype not in _MERGED_DTYPES):
        raise AlignMolError(f"A dtype goes with --merge, and is one of {', '.join(_MERGED_DTYPES)}.")
    with atomic(out) as draft:
        if merge:
            _write_merged(run, weights, draft, dtype or "float32")
        else:
            adapters.write(weights, draft)
        results = read_json(adapters.folder.results) if adapters.folder.results.exists() else {}
        (draft / "README.md").write_text(card(results | {"adapters": adapters.found}, point, merge), encoding="utf-8")
    return out


def _write_merged(run: str | Path, weights: Mapping[str, float], out: Path, dtype: str) -> None:
    model, tokenizer = load(run, weights, "cpu", "float32")
    head = model.get_output_embeddings()
    if hasattr(head, "base_layer"):  # an update of the head must not reach embeddings that are tied to it
        head.base_layer.weight = torch.nn.Parameter(head.base_layer.weight.clone())
        model.config.tie_word_embeddings = False
    model.merge_and_unload().to(getattr(torch, dtype)).save_pretrained(out)
    tokenizer.save_pretrained(out)


def load(
    run: str | Path, weights: Mapping[str, float], device: Any = None, dtype: str | None = None
) -> tuple[Any, Any]:
    """The PeftModel for these weights, and its tokenizer. By default on the best device, in the run's `dtype`."""
    adapters = Adapters.of(run)
    with tempfile.TemporaryDirectory() as scratch:
        adapters.write(weights, Path(scratch) / "adapter")
        model = lora.wrap(adapters.base(device, dtype), Path(scratch) / "adapter")
    model.align_mol_adapters = adapters
    return model, adapters.tokenizer()


def set_weights(model: Any, weights: Mapping[str, float]) -> None:
    """Switch a model from `load` to other weights, in place."""
    adapters = getattr(model, "align_mol_adapters", None)
    if adapters is None:
        raise AlignMolError("set_weights takes a model from align_mol.load.")
    if Adapters.of(adapters.folder.path).found["fingerprint"] != adapters.found["fingerprint"]:
        raise AlignMolError(f"{adapters.folder.path} has new adapters since this model was loaded. Load it again.")
    set_peft_model_state_dict(model, lora.state_dict(adapters.factors(weights)))
