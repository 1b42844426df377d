"""Whether a base model still has the weights that a run's adapters were trained on."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from safetensors import safe_open

from align_mol.errors import AlignMolError
from align_mol.policy.source import find
from align_mol.storage import fingerprint, read_json


def _weight_files(name: str) -> list[Path]:
    if whole := find(name, "model.safetensors"):
        return [whole]
    index = find(name, "model.safetensors.index.json")
    shards = set(read_json(index)["weight_map"].values()) if index else ()
    return [path for shard in shards if (path := find(name, shard))]


def weights_mark(name: str) -> str:
    """A hash of the first row of each of a model's matrices, in bfloat16, which is quick to read at any size.

    Training changes it, even a merged LoRA's. Copying the files does not, nor saving them again in other shards or in
    float32 or bfloat16.
    """
    rows = set()  # a tied head may or may not be stored
    for path in _weight_files(name):
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                if (dimensions := len(tensor.get_shape())) > 1:
                    row = tensor[(0,) * (dimensions - 1)].bfloat16().float()
                    rows.add(sha256(row.numpy()).hexdigest())
    return fingerprint(sorted(rows))


def require_same_weights(name: str, adapters: dict[str, Any]) -> None:
    """`adapters` is their summary. Those from before release 0.5.3 have no mark."""
    if "base_weights" in adapters and adapters["base_weights"] != weights_mark(name):
        raise AlignMolError(
            f"'{name}' no longer has the weights that these adapters were trained on. "
            "Put the earlier model back, or train on this one with `align-mol run`."
        )
