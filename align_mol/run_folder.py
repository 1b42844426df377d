"""The run folder: where everything lies, and the manifest. docs/run-folder.md describes the format."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from align_mol.config import Config
from align_mol.errors import AlignMolError
from align_mol.storage import Row, Shards, read_json, write_json, write_text

FORMAT = 3
_LIBRARIES = ("align-mol", "torch", "transformers", "peft", "trl", "accelerate", "datasets")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def pseudo_labels(self) -> Path:
        return self.path / "pseudo_labels"

    @property
    def adapters(self) -> Path:
        return self.path / "adapters"

    @property
    def evaluation(self) -> Path:
        return self.path / "evaluation"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def saved_config(self) -> Path:
        return self.path / "resolved_config.yaml"

    @property
    def reports(self) -> tuple[Path, Path, Path]:
        """The page, the picture and the table that are made from the results."""
        return self.path / "report.html", self.path / "front.png", self.path / "results.csv"

    def reward(self, objective: str) -> Path:
        return self.path / "rewards" / objective

    def cache(self, kind: str, key: str) -> Path:
        return self.path / "cache" / f"{kind}-{key}"

    def shards(self, kind: str, key: str) -> Shards:
        return Shards(self.cache(kind, key))

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = read_json(self.path / "manifest.json")
        except (OSError, ValueError):
            manifest = None
        if not isinstance(manifest, dict) or "align_mol_format" not in manifest:
            raise AlignMolError(f"{self.path} is not a run folder: it has no manifest.json from align-mol.")
        if manifest["align_mol_format"] > FORMAT:
            raise AlignMolError(f"{self.path} was written by a newer align-mol. Upgrade to open it.")
        return manifest

    @classmethod
    def at(cls, run: str | Path) -> "RunFolder":
        folder = cls(Path(run).expanduser().resolve())
        folder.manifest()
        return folder

    def finished(self, part: Path) -> dict[str, Any]:
        """What a stage that must have run says of its output."""
        if found := read_json(part) if part.is_file() else summary(part):
            return found
        raise AlignMolError(f"{self.path} has no {part.name} yet. Finish it with `align-mol run`.")

    def evaluated(self) -> dict[str, Any]:
        results = self.finished(self.results)
        if "fronts" not in results:
            raise AlignMolError(
                f"{self.path} is from release 0.1. Bring its figures up to date: `align-mol evaluate RUN`."
            )
        return results

    def replies(self) -> list[Row]:
        return list(Shards(self.evaluation).rows())

    def claim(self) -> None:
        """Make the folder a run's, unless it holds something else that a run might overwrite."""
        if (self.path / "manifest.json").exists():
            self.manifest()
        elif self.path.is_file() or any(not entry.name.startswith(".") for entry in self.path.glob("*")):
            raise AlignMolError(f"output_dir: {self.path} holds other files. Choose a new or empty folder.")
        else:
            write_json(self.path / "manifest.json", {"align_mol_format": FORMAT, "stages": {}})

    def save_config(self, config: Config) -> None:
        write_text(
            self.saved_config, yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        )

    def finish(self, stage: str, key: str) -> None:
        """Note in the manifest the fingerprint of the inputs that a stage last ran on."""
        manifest = self.manifest()
        if stage in ("rewards", "adapters"):  # all else is alike in every format
            manifest["align_mol_format"] = FORMAT
        manifest["libraries"] = {name: version(name) for name in _LIBRARIES}
        manifest["stages"][stage] = key
        write_json(self.path / "manifest.json", manifest)


def summary(folder: Path, key: str | None = None) -> dict[str, Any] | None:
    """The summary.json of a stage's output, if it is there and was made from the inputs with fingerprint `key`."""
    found = read_json(folder / "summary.json") if (folder / "summary.json").exists() else None
    return found if found and key in (None, found["fingerprint"]) else None
