"""Where a model's files are, and what can be known without loading its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from align_mol.data.tokens import Chat
from align_mol.errors import AlignMolError
from align_mol.storage import fingerprint, read_json

SAFELY = {"use_safetensors": True, "trust_remote_code": False}  # no pickles, and no code from the model's folder


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the libraries' complaints about a model into a message for the user.

    By default transformers would also fetch kernels from the hub. Those are remote code, and the ones that it picks for
    a model in evaluation mode need not have a backward pass.
    """
    try:
        with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
            yield
    except (OSError, ValueError) as error:
        raise AlignMolError(f"Cannot load the model '{name}' (a hub name or a folder): {error}") from error


def find(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).exists() else None
    with loading(name):
        try:
            return Path(hf_hub_download(name, file))
        except EntryNotFoundError:
            return None


@dataclass(frozen=True)
class ModelSource:
    base: str  # a hub name or a folder
    adapter: str | None  # the user's own PEFT adapter on top of it
    version: str  # changes when the files do

    @classmethod
    def locate(cls, name: str) -> "ModelSource":
        if adapter := find(name, "adapter_config.json"):
            base = cls.locate(read_json(adapter)["base_model_name_or_path"])
            return cls(base.base, name, fingerprint(base.version, _version(adapter.parent)))
        if config := find(name, "config.json"):
            return cls(name, None, _version(config.parent))
        raise AlignMolError(f"Cannot find the model '{name}': it has no config.json, or the hub is out of reach.")

    def tokenizer(self, rough: bool = False) -> Any:
        """A `rough` one, good for counting, is read straight from tokenizer.json. That spares importing torch."""
        import transformers

        name = self.adapter if self.adapter and find(self.adapter, "tokenizer_config.json") else self.base
        kind = "PreTrainedTokenizerFast" if rough and find(name, "tokenizer.json") else "AutoTokenizer"
        with loading(name):
            return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)

    def chat(self, max_prompt_tokens: int, max_reply_tokens: int, tokenizer: Any = None) -> Chat:
        generation = find(self.base, "generation_config.json")
        stops = read_json(generation).get("eos_token_id") if generation else None
        config = read_json(find(self.base, "config.json") or Path())
        config = config.get("text_config", config)
        if context := config.get("max_position_embeddings", config.get("n_positions")):
            if max_reply_tokens >= context:
                raise AlignMolError(f"sampling.max_new_tokens: the model holds {context} tokens in all. Lower it.")
            max_prompt_tokens = min(max_prompt_tokens, context - max_reply_tokens - 1)
        stops = stops if isinstance(stops, list) else [stops]
        return Chat(tokenizer or self.tokenizer(), max_prompt_tokens, max_reply_tokens, stops)


def adapter_version(name: str, base: str) -> str:
    """Of someone's adapter for `base`. Models are matched by their last name, since theirs may be a folder."""
    if not (config := find(name, "adapter_config.json")):
        raise AlignMolError(f"'{name}' is no PEFT adapter: it has no adapter_config.json.")
    theirs = read_json(config).get("base_model_name_or_path")
    if theirs and Path(theirs).name.casefold() != Path(base).name.casefold():
        raise AlignMolError(f"'{name}' is an adapter for {theirs}, not for {base}.")
    return _version(config.parent)


def _version(folder: Path) -> str:
    if folder.parent.name == "snapshots":  # the hub's cache names a folder by its commit
        return folder.name
    files = sorted(file for file in folder.iterdir() if file.is_file())
    return fingerprint([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
