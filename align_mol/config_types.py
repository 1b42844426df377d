"""The kinds of value that settings have: sources of data, model names, functions and names."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationInfo

IN_MEMORY = "(in memory)"  # what a saved config says for data or a function that came from Python


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class HubData(Section):
    """The arguments of `datasets.load_dataset`."""

    dataset: str
    split: str = "train"
    name: str | None = None
    data_dir: str | None = None
    revision: str | None = None


def _locate(path: str | Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / Path(path).expanduser()).resolve()


def _source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str | Path):
        return _locate(value, info)
    if isinstance(value, dict):
        return HubData.model_validate(value)
    if isinstance(value, HubData | list) or hasattr(value, "column_names"):
        return value
    raise ValueError("give a file's path, {dataset: NAME} for a data set on the hub, a Dataset or a list of rows")


def _sources(value: Any, info: ValidationInfo) -> Any:
    """Labels cannot be bare strings, so a list of those names files."""
    if isinstance(value, list | tuple) and value and all(isinstance(part, str | Path) for part in value):
        return tuple(_locate(part, info) for part in value)
    return None if value is None else _source(value, info)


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


def _written(value: Any) -> Any:
    if isinstance(value, HubData):
        return value.model_dump(exclude_none=True)
    if isinstance(value, tuple):
        return [_written(part) for part in value]
    return None if value is None else str(value) if isinstance(value, str | Path) else IN_MEMORY


def _name(value: str) -> str:
    if not value.replace("-", "_").isidentifier() or len(value) > 40:
        raise ValueError("a name has up to 40 letters, digits, '-' and '_', and starts with a letter")
    return value


Source = Annotated[Any, BeforeValidator(_source), PlainSerializer(_written)]
ModelName = Annotated[str, BeforeValidator(_model_name)]
Function = Annotated[str | Callable[..., Any], BeforeValidator(_function), PlainSerializer(_written)]
Name = Annotated[str, AfterValidator(_name)]
Sources = Annotated[Any, BeforeValidator(_sources), PlainSerializer(_written)]
Folder = Annotated[Path, AfterValidator(_locate)]
Answer = Annotated[str, BeforeValidator(_answer)]
