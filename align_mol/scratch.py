"""Collections that may outgrow memory. Each is a private SQLite file, which goes when its process does.

Values are plain data: numbers, text, and lists, tuples and dicts of them.
"""

import marshal
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from align_mol.errors import AlignMolError

_CACHE_KIB = 8192


def _insert(database: sqlite3.Connection, items: Iterable[tuple[Any, Any]], then: str = "") -> None:
    try:
        database.executemany("REPLACE INTO items VALUES (?, ?)", ((key, marshal.dumps(value)) for key, value in items))
        database.execute(then)
    except sqlite3.OperationalError as error:
        raise AlignMolError(f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with room.") from None


def _database(columns: str) -> sqlite3.Connection:
    database = sqlite3.connect("")
    database.executescript(
        f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KIB}; CREATE TABLE items ({columns})"
    )
    return database


class DiskDict:
    def __init__(self, items: Iterable[tuple[str | int, Any]] = ()) -> None:
        self._database = _database("key PRIMARY KEY, value")
        self.update(items)

    def update(self, items: Iterable[tuple[str | int, Any]]) -> None:
        _insert(self._database, items)

    def __contains__(self, key: object) -> bool:
        return self._database.execute("SELECT 1 FROM items WHERE key = ?", (key,)).fetchone() is not None

    def __getitem__(self, key: str | int) -> Any:
        found = self._database.execute("SELECT value FROM items WHERE key = ?", (key,)).fetchone()
        if found is None:
            raise KeyError(key)
        return marshal.loads(found[0])


class DiskSorted:
    """Pairs of a key and a value, by key. Those with one key keep their order."""

    def __init__(self, items: Iterable[tuple[str, Any]]) -> None:
        self._database = _database("key, value")
        _insert(self._database, items, then="CREATE TABLE sorted AS SELECT * FROM items ORDER BY key, rowid")

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for key, value in self._database.execute("SELECT * FROM sorted ORDER BY rowid"):
            yield key, marshal.loads(value)

    def distinct_keys(self) -> int:
        return int(self._database.execute("SELECT count(DISTINCT key) FROM sorted").fetchone()[0])
