"""Files that an interruption cannot leave half written, named by what they were computed from."""

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Row = dict[str, Any]

_DIGEST = 12  # bytes
_PARTIAL = ".partial-"
_canonical = json.JSONEncoder(sort_keys=True).encode


def fingerprint(*parts: Any) -> str:
    """96 bits of a hash over anything that JSON can hold."""
    return hashlib.blake2b(_canonical(parts).encode(), digest_size=_DIGEST).hexdigest()


def fingerprint_ending_in(items: Iterable[Any], *parts: Any) -> str:
    """`fingerprint(*parts, list(items))`, without holding the items."""
    digest = hashlib.blake2b(_canonical([*parts, []]).removesuffix("]]").encode(), digest_size=_DIGEST)
    for index, item in enumerate(items):
        digest.update(f"{', ' if index else ''}{_canonical(item)}".encode())
    digest.update(b"]]")
    return digest.hexdigest()


@contextmanager
def atomic(path: Path, keep: bool = True) -> Iterator[Path]:
    """Yield a scratch path. What is written there takes the place of `path` if the block succeeds, and if `keep`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_PARTIAL) as scratch:
        draft = Path(scratch) / path.name
        yield draft
        if keep:
            if path.is_dir():
                path.rename(draft.with_name(f"{path.name}.old"))
            draft.replace(path)


def remove_partial(folder: Path) -> None:
    """Delete what `atomic` left behind in a killed process."""
    for scratch in list(folder.rglob(f"{_PARTIAL}*")):
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


class Shards:
    """A folder of Parquet files that only grows. Processes may append to it side by side."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def append(self, rows: Sequence[Row], name: str | None = None) -> None:
        if rows:
            with atomic(self.folder / f"{name or fingerprint([row['key'] for row in rows])}.parquet") as draft:
                pq.write_table(pa.Table.from_pylist(rows), draft, compression="zstd")

    def rows(self, columns: list[str] | None = None) -> Iterator[Row]:
        for shard in sorted(self.folder.glob("*.parquet")):
            for batch in pq.ParquetFile(shard).iter_batches(256, columns=columns, use_threads=False):
                yield from batch.to_pylist()

    def read(self) -> dict[str, Row]:
        """Every row, by its `key`."""
        return {row["key"]: row for row in self.rows()}
