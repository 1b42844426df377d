"""Rows from a file, a hub data set or memory.

CSV and JSON go through the standard library, because the loaders of `datasets` rewrite text such as `NA` and `007`.
"""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from align_mol.config_types import HubData
from align_mol.data import sheets
from align_mol.errors import AlignMolError, suggest

Located = Iterator[tuple[str, Any]]


@dataclass(slots=True)
class Row:
    """One row and where it came from. Column names match whatever their case and outer spaces."""

    where: str
    cells: dict[str, Any]

    def has(self, column: str) -> bool:
        return self.cells.get(_column(column)) not in (None, "")

    def __getitem__(self, column: str) -> Any:
        if _column(column) not in self.cells:
            raise self.error(f"there is no column '{column}'. {suggest(column, self.cells)}")
        if self.cells[_column(column)] is None:
            raise self.error(f"'{column}' has no value. Fill it in or remove the row.")
        return self.cells[_column(column)]

    def error(self, problem: str) -> AlignMolError:
        return AlignMolError(f"{self.where}: {problem}")


@lru_cache(maxsize=1024)
def _column(name: Any) -> str:
    return str(name).strip().lower()


def describe(source: Any) -> str:
    if isinstance(source, tuple):
        return ", ".join(map(describe, source))
    return str(source) if isinstance(source, Path) else source.dataset if isinstance(source, HubData) else "the data"


def read_rows(source: Any) -> Iterator[Row]:
    """The rows of `source` that are not blank. A bare string is a row with a `prompt`."""
    name = describe(source)
    located = (
        _file(source)
        if isinstance(source, Path)
        else _numbered(_hub(source) if isinstance(source, HubData) else source)
    )
    empty = True
    for place, cells in located:
        if isinstance(cells, str):
            cells = {"prompt": cells}
        if not isinstance(cells, Mapping):
            raise AlignMolError(f"{name}, {place}: expected named columns, found {type(cells).__name__}.")
        if any(value is not None and (not isinstance(value, str) or value.strip()) for value in cells.values()):
            empty = False
            yield Row(f"{name}, {place}", {_column(column): value for column, value in cells.items()})
    if empty:
        raise AlignMolError(f"There are no rows in {name}.")


def _numbered(rows: Iterable[Any]) -> Located:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _hub(source: HubData) -> Iterable[Any]:
    from datasets import load_dataset

    try:
        return load_dataset(source.dataset, **source.model_dump(exclude={"dataset"}))
    except (OSError, ValueError) as error:
        raise AlignMolError(f"Cannot load the data set {source.dataset}: {error}") from error


def _file(path: Path) -> Located:
    readers = {".jsonl": _json_lines, ".json": _json, ".csv": _delimited, ".tsv": _delimited, ".txt": _lines}
    suffix = path.suffix.lower()
    if suffix not in (*readers, ".parquet"):
        raise AlignMolError(f"{path}: the name must end in one of {', '.join(readers)}, .parquet.")
    try:
        if suffix == ".parquet":
            import pyarrow.parquet as pq

            yield from _numbered(row for batch in pq.ParquetFile(path).iter_batches() for row in batch.to_pylist())
        else:
            with path.open(encoding="utf-8-sig", newline="") as file:
                yield from readers[suffix](file)
    except OSError as error:
        raise AlignMolError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise AlignMolError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    except ValueError as error:
        raise AlignMolError(f"{path}: {error}") from None


def _lines(file: TextIO) -> Located:
    return ((f"line {number}", line) for number, line in enumerate(file, 1) if line.strip())


def _json_lines(file: TextIO) -> Located:
    for place, line in _lines(file):
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place} is not JSON ({error.msg}, column {error.colno}). Put one object a line."
            ) from None


def _json(file: TextIO) -> Located:
    rows = json.load(file)
    if not isinstance(rows, list):
        raise ValueError("expected a list of rows.")
    return _numbered(rows)


def _delimited(file: TextIO) -> Located:
    csv.field_size_limit(2**31 - 1)
    first = next((line for line in file if line.strip()), "")
    file.seek(0)
    delimiter = max("\t,;" if file.name.lower().endswith(".tsv") else ",;\t", key=first.count)
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
    rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [_column(name) for name in next(rows, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"two columns are named '{repeated[0]}'. Rename one.")
        for cells in rows:
            if len(cells) < len(header) - header.count("") or any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"line {reader.line_num} has {len(cells)} cells, but the header has {len(header)}. "
                    f"The first row must name the columns, and text that holds {delimiter!r} needs double quotes."
                )
            row = dict(zip(header, cells, strict=False))
            yield f"line {reader.line_num}", sheets.restore(row) if sheets.MARK in row else row
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}. Check the double quotes.") from None
