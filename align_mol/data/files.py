"""The rows of one file, each with its place in it.

CSV and JSON go through the standard library, because the loaders of `datasets` rewrite text such as `NA` and `007`.
"""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

from align_mol.config_types import SUFFIXES
from align_mol.data import sheets
from align_mol.errors import AlignMolError, suggest

MAX_LINE = 2**24  # characters
_TITLE_ROWS = 20  # that may stand above the header

Located = Iterator[tuple[str, Any]]


@lru_cache(maxsize=1024)
def column_name(name: Any) -> str:
    return str(name).strip().lower()


def numbered(rows: Iterable[Any]) -> Located:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def read_file(path: Path, names: Collection[str], sheet: str | None = None) -> Located:
    """A table's header is the first row that has one of `names`."""
    zipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if zipped else path).suffix.lower()
    readers: dict[str, Callable[[IO[str]], Located]] = {".jsonl": _json_lines, ".json": _json, ".txt": _text}
    readers |= {".csv": partial(_delimited, names, ",;\t"), ".tsv": partial(_delimited, names, "\t,;")}
    try:
        if path.is_dir():
            yield from numbered(_saved_dataset(path))
        elif suffix in readers:
            with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
                yield from readers[suffix](file)
        elif suffix == ".xlsx" and not zipped:
            yield from _workbook(path, names, sheet)
        elif suffix == ".parquet" and not zipped:
            import pyarrow.parquet as pq

            yield from numbered(row for batch in pq.ParquetFile(path).iter_batches(4096) for row in batch.to_pylist())
        else:
            path.stat()
            raise ValueError(f"the name must end in one of {', '.join(SUFFIXES)}. Text files may add .gz.")
    except (OSError, EOFError, BadZipFile, zlib.error, RecursionError) as error:
        raise AlignMolError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    except UnicodeDecodeError:
        raise AlignMolError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    except ValueError as error:
        raise AlignMolError(f"{path}: {error}") from None


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise ValueError(f"line {number} is longer than the limit of {MAX_LINE:,} characters.")
        yield line


def _text(file: IO[str]) -> Located:
    return ((f"line {number}", line) for number, line in enumerate(_lines(file), 1) if not line.isspace())


def _json_lines(file: IO[str]) -> Located:
    for place, line in _text(file):
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place} is not JSON ({error.msg}, column {error.colno}). Put one object a line."
            ) from None


def _json(file: IO[str]) -> Located:
    try:
        rows = json.load(file)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        file.seek(0)  # pandas and `datasets` write JSON Lines under any name
        return _json_lines(file)
    lists = {key: value for key, value in rows.items() if isinstance(value, list)} if isinstance(rows, dict) else {}
    if len(lists) > 1:
        raise ValueError(f"several keys hold a list ({', '.join(lists)}). Save the rows in a file of their own.")
    if not lists and not isinstance(rows, list):
        raise ValueError("expected a list of rows, or one key that holds such a list.")
    return numbered(next(iter(lists.values()), rows))


def _saved_dataset(path: Path) -> Iterable[Any]:
    from datasets import DatasetDict, load_from_disk

    if isinstance(dataset := load_from_disk(str(path)), DatasetDict):
        raise ValueError(f"it holds the splits {', '.join(dataset)}. Add one of them to the path.")
    return dataset


def _delimited(names: Collection[str], delimiters: str, file: IO[str]) -> Located:
    csv.field_size_limit(MAX_LINE)
    lines = _lines(file)
    top = list(islice(lines, _TITLE_ROWS))
    at = _header_at([re.split(f'["{delimiters}]', line) for line in top], names)
    delimiter = max(delimiters, key="".join(top[at : at + 1]).count)
    if delimiter not in "".join(top[at : at + 1]):
        delimiter = "\x1f"  # one column, in which no comma separates anything
    reader = csv.reader(chain(top[at:], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    advice = f"The header must name the columns, and text that holds {delimiter!r} needs double quotes."
    try:
        yield from _under_header(((f"line {at + reader.line_num}", cells) for cells in reader), advice)
    except csv.Error as error:
        raise ValueError(f"line {at + reader.line_num}: {error}. Check the double quotes.") from None


def _workbook(path: Path, names: Collection[str], sheet: str | None) -> Located:
    from openpyxl import load_workbook

    try:
        book = load_workbook(path, data_only=True)
    except KeyError:
        raise ValueError("it is not an Excel workbook.") from None
    if sheet is not None and sheet not in book.sheetnames:
        raise ValueError(f"there is no sheet '{sheet}'. {suggest(sheet, book.sheetnames)}")
    tables = {
        page.title: [[_shown(cell) for cell in row] for row in page.iter_rows()]
        for page in book.worksheets
        if sheet in (None, page.title)
    }
    headed = [title for title, rows in tables.items() if any(_names_in(row, names) for row in rows[:_TITLE_ROWS])]
    if len(headed) > 1:
        raise ValueError(f"the sheets {', '.join(headed)} all hold rows. Choose one: {{path: FILE, sheet: NAME}}.")
    rows = tables[(headed or list(tables))[0]]
    at = _header_at(rows[:_TITLE_ROWS], names)
    return _under_header(islice(numbered(rows), at, None), "")


def _shown(cell: Any) -> str:
    """A cell as text. A date or a percentage is no longer what was typed, so it is written in one plain way."""
    value = cell.value
    if cell.data_type == "e":
        raise ValueError(f"cell {cell.coordinate} holds the error {value}. Was text taken for a formula?")
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, bool | date | time | timedelta | str):
        return str(value).upper() if isinstance(value, bool) else str(value).replace("_x000D_", "")
    return "" if value is None else f"{100 * value:g}%" if "%" in cell.number_format else f"{value:.15g}"


def _names_in(cells: list[str], names: Collection[str]) -> int:
    return sum(column_name(cell) in names for cell in cells)


def _header_at(rows: list[list[str]], names: Collection[str]) -> int:
    """The first row with two known names, or else one, or else the first that is not blank."""
    ranks = [(min(_names_in(cells, names), 2), any(cell.strip() for cell in cells)) for cells in rows]
    return ranks.index(max(ranks)) if ranks else 0


def _under_header(located: Located, advice: str) -> Located:
    rows = ((place, cells) for place, cells in located if any(cell.strip() for cell in cells))
    header = [column_name(name) for name in next(rows, ("", []))[1]]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"two columns are named '{repeated[0]}'. Rename one.")
    needed = max((index + 1 for index, name in enumerate(header) if name), default=0)
    for place, cells in rows:
        if len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"{place} has {len(cells)} cells, but the header has {len(header)}. {advice}")
        row = dict(zip(header, cells, strict=False))
        yield place, sheets.restore(row) if sheets.MARK in row else row
