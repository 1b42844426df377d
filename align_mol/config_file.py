"""From a YAML file or a dict, with `key=value` overrides, to a checked Config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from align_mol.config import Config
from align_mol.config_types import Files, HubData, Section
from align_mol.errors import AlignMolError, suggest

ConfigLike = Config | Mapping[str, Any] | str | Path


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is repeated", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """Paths are relative to the config file, or to the working directory if there is no file."""
    if isinstance(source, Config):
        if not overrides:
            return source
        source = {key: getattr(source, key) for key in source.model_fields_set}
    if isinstance(source, Mapping):
        settings, folder, origin = dict(source), Path(), "The config"
    else:
        settings, folder, origin = read_settings(Path(source)), Path(source).parent, str(source)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise AlignMolError(f"Write the override '{override}' as key=value, such as sampling.candidates=8.")
        settings = _with(settings, key.strip().split("."), _parse(text, f"The override of {key}"))
    try:
        return Config.model_validate(settings, context={"folder": folder})
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors())
        raise AlignMolError(f"{origin} is not valid:{problems}") from None


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise AlignMolError(f"Cannot read the config {path}: {error.strerror}.") from None
    if not isinstance(settings, dict):
        raise AlignMolError(f"{path} must hold `key: value` settings. `align-mol init DIR` writes an example.")
    return settings


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise AlignMolError(f"{origin} is not valid YAML: {error}") from None


def _with(settings: Any, keys: list[str], value: Any) -> Any:
    """A copy of `settings` with one value replaced."""
    if not keys:
        return value
    section = dict(settings) if isinstance(settings, Mapping | Section) else {}
    return section | {keys[0]: _with(section.get(keys[0]), keys[1:], value)}


def _explain(problem: Any) -> str:
    path = [str(part) for part in problem["loc"] if part != "[key]"]
    if problem["type"] == "extra_forbidden":
        message = f"unknown key. {suggest(path[-1], _keys_at(path[:-1]))}"
    elif problem["type"] == "missing":
        message = "this key is required"
    else:
        message = problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(path)}: {message}" if path else message


def _keys_at(path: list[str]) -> list[str]:
    """The valid keys of the section at `path`."""
    section: type[Section] = Config
    parts = iter(path)
    for part in parts:
        if part not in section.model_fields:
            break
        annotation: Any = section.model_fields[part].annotation
        if getattr(annotation, "__origin__", None) is dict:
            next(parts)  # a name of the user's choosing
        options = (annotation, *get_args(annotation))
        section = next((kind for kind in options if isinstance(kind, type) and issubclass(kind, Section)), HubData)
    return [*section.model_fields, *(Files.model_fields if section is HubData else ())]
