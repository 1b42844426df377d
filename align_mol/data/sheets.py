"""The CSV files that we write. A spreadsheet leaves their text alone, and we read it back unchanged.

Text that does not start with a letter gets an apostrophe in front, so that it is no formula, number or date. Only a
file with the column `MARK` loses those apostrophes when it is read.
"""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from align_mol.storage import Row, atomic

MARK = "align_mol_row"


def _cell(value: Any) -> Any:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return f"'{text}" if isinstance(text, str) and text and not text[0].isalpha() else text


def write(path: Path, rows: Sequence[Row]) -> None:
    """With a byte-order mark, without which Excel does not take a file for UTF-8."""
    columns = dict.fromkeys(column for row in rows for column in row)
    with atomic(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*columns, MARK])
        writer.writerows([*(_cell(row.get(c, "")) for c in columns), number] for number, row in enumerate(rows, 1))


def prompt_cells(messages: list[dict[str, str]]) -> Row:
    """A conversation is shown as text in `prompt`, and kept exactly in `messages`."""
    if len(messages) == 1:
        return {"prompt": messages[0]["content"]}
    return {"prompt": "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in messages), "messages": messages}


def restore(cells: dict[str, str]) -> Row:
    row: Row = {column: text.removeprefix("'") for column, text in cells.items()}
    if row.get("messages"):
        row["prompt"] = row["messages"] = json.loads(row["messages"])
    return row
