"""The kinds of value that settings have: sources of data, model names, functions and names."""

import glob
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationInfo

IN_MEMORY = "(in memory)"  # what a saved config says for data or a function that came from Python
SUFFIXES = ".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _locate(path: str | Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / Path(path).expanduser()).resolve()


def _paths(value: Any, info: ValidationInfo) -> Path | tuple[Path, ...]:
    """One path, or several from a list or a pattern with `*`."""
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str | Path) for name in names):
        raise ValueError("give a path or a list of paths")
    found: list[Path] = []
    for path in (_locate(name, info) for name in names):
        pattern = "*".join(map(glob.escape, str(path).split("*")))
        matches = sorted(map(Path, glob.glob(pattern, recursive=True))) if "*" in str(path) else [path]  # noqa: PTH207
        if not matches:
            raise ValueError(f"no file matches {path}")
        found += matches
    return found[0] if len(found) == 1 else tuple(dict.fromkeys(found))


def _written(value: Any) -> Any:
    if isinstance(value, Section):
        return value.model_dump(exclude_defaults=True)
    if isinstance(value, tuple):
        return [_written(part) for part in value]
    return None if value is None else str(value) if isinstance(value, str | Path) else IN_MEMORY


class _Rows(Section):
    columns: dict[str, str] = Field(default_factory=dict)
    reply_is_candidate: bool = False


class HubData(_Rows):
    """With the arguments of `datasets.load_dataset`."""

    dataset: str
    split: str = "train"
    name: str | None = None
    data_dir: str | None = None
    revision: str | None = None


class Files(_Rows):
    path: Annotated[Any, BeforeValidator(_paths), PlainSerializer(_written)]
    sheet: str | None = None


def _names_a_file(value: Any, info: ValidationInfo) -> bool:
    """Other strings in a list are prompts, even one that ends in a file's name."""
    if not isinstance(value, str) or not value.lower().removesuffix(".gz").endswith(SUFFIXES):
        return isinstance(value, Path)
    return len(value.split()) == 1 or (len(value) < 256 and _locate(value, info).exists())


def _source(value: Any, info: ValidationInfo) -> Any:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    if isinstance(value, str | Path) or (is_list and all(_names_a_file(part, info) for part in value)):
        return _paths(value, info)
    if isinstance(value, dict):
        return (HubData if "dataset" in value else Files).model_validate(value, context=info.context)
    if isinstance(value, _Rows | list) or hasattr(value, "column_names"):
        return value
    raise ValueError("give a file's path, {dataset: NAME} for a data set on the hub, a Dataset or a list of rows")


def _answer(value: Any) -> str:
    """YAML reads a bare yes or no as a truth value."""
    return ("No", "Yes")[value] if isinstance(value, bool) else str(value).strip()


def _model_name(value: Any, info: ValidationInfo) -> Any:
    is_folder = isinstance(value, str | Path) and _locate(value, info).is_dir()
    return str(_locate(value, info)) if is_folder or isinstance(value, Path) else value


def _function(value: Any, info: ValidationInfo) -> Any:
    if callable(value):
        return value
    file, _, name = str(value).rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError("write it as FILE.py:NAME")
    return f"{_locate(file, info)}:{name}"


def _name(value: str) -> str:
    if not value.replace("-", "_").isidentifier() or len(value) > 40:
        raise ValueError("a name has up to 40 letters, digits, '-' and '_', and starts with a letter")
    return value


Source = Annotated[Any, BeforeValidator(_source), PlainSerializer(_written)]
ModelName = Annotated[str, BeforeValidator(_model_name)]
Function = Annotated[str | Callable[..., Any], BeforeValidator(_function), PlainSerializer(_written)]
Name = Annotated[str, AfterValidator(_name)]
Folder = Annotated[Path, AfterValidator(_locate)]
Answer = Annotated[str, BeforeValidator(_answer)]
