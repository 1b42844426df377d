"""Rows from files, a hub data set or memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from align_mol.config_types import Files, HubData
from align_mol.data.files import column_name, numbered, read_file
from align_mol.data.sheets import MARK
from align_mol.errors import AlignMolError, suggest

# What a header is known by.
_NAMES = {"prompt", "messages", "conversations", "instruction", "chosen", "rejected", "response", "completion"}
_NAMES |= {"response_0", "response_1", "winner", "rating", "label", "input"}


@dataclass(slots=True)
class Row:
    """One row and where it came from. Column names match whatever their case and outer spaces."""

    where: str
    cells: dict[str, Any]

    def has(self, column: str) -> bool:
        return self.cells.get(column_name(column)) not in (None, "")

    def __getitem__(self, column: str) -> Any:
        if column_name(column) not in self.cells:
            raise self.error(f"there is no column '{column}'. {suggest(column, self.cells)}")
        if self.cells[column_name(column)] is None:
            raise self.error(f"'{column}' has no value. Fill it in or remove the row.")
        return self.cells[column_name(column)]

    def error(self, problem: str) -> AlignMolError:
        return AlignMolError(f"{self.where}: {problem}")


def parts(source: Any) -> list[Any]:
    """A source as sources of one file each."""
    if isinstance(source, Files):
        return [source.model_copy(update={"path": path}) for path in parts(source.path)]
    return list(source) if isinstance(source, tuple) else [source]


def describe(source: Any) -> str:
    if isinstance(source, Path | tuple | Files):
        return ", ".join(str(getattr(part, "path", part)) for part in parts(source))
    return source.dataset if isinstance(source, HubData) else "the data"


def read_rows(source: Any, columns: Mapping[str, str] | None = None) -> Iterator[Row]:
    """The rows of `source` that are not blank. A bare string is a row with a `prompt`.

    `columns` gives the user's name for each of ours, as the source's own `columns` does.
    """
    mapping = {**(columns or {}), **(source.columns if isinstance(source, Files | HubData) else {})}
    renamed = {column_name(ours): column_name(theirs) for ours, theirs in mapping.items()}
    for part in parts(source):
        name, empty = describe(part), True
        for place, cells in _located(part, _NAMES | {*renamed.values()}):
            if isinstance(cells, str):
                cells = {"prompt": cells}
            if not isinstance(cells, dict | Mapping):
                raise AlignMolError(f"{name}, {place}: expected named columns, found {type(cells).__name__}.")
            if any(value is not None and (not isinstance(value, str) or value.strip()) for value in cells.values()):
                empty = False
                row = Row(f"{name}, {place}", {column_name(column): value for column, value in cells.items()})
                yield _renamed(row, renamed) if renamed and MARK not in row.cells else row
        if empty:
            raise AlignMolError(f"There are no rows in {name}.")


def _renamed(row: Row, renamed: dict[str, str]) -> Row:
    """Only a mapping that fits no column is an error, since a row may leave out an optional one."""
    found = {ours: row.cells[theirs] for ours, theirs in renamed.items() if theirs in row.cells}
    if not found:
        theirs = next(iter(renamed.values()))
        raise row.error(f"`columns` names '{theirs}', but there is no such column. {suggest(theirs, row.cells)}")
    gone = {*renamed, *renamed.values()}
    return Row(row.where, {column: value for column, value in row.cells.items() if column not in gone} | found)


def _located(source: Any, names: set[str]) -> Iterable[tuple[str, Any]]:
    if isinstance(source, Files):
        return read_file(source.path, names, source.sheet)
    if isinstance(source, Path):
        return read_file(source, names)
    return numbered(_hub(source) if isinstance(source, HubData) else source)


def _hub(source: HubData) -> Iterable[Any]:
    from datasets import load_dataset

    try:
        return load_dataset(source.dataset, **source.model_dump(include={"split", "name", "data_dir", "revision"}))
    except (OSError, ValueError) as error:
        raise AlignMolError(f"Cannot load the data set {source.dataset}: {error}") from error
