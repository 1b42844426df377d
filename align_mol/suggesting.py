"""`suggest`: the pairs of the pool's candidates on which a reward model is least sure, as a CSV to fill in."""

import heapq
from collections.abc import Iterator
from itertools import combinations
from operator import itemgetter
from pathlib import Path

from align_mol import errors
from align_mol.data import sheets
from align_mol.data.pairs import pair_key
from align_mol.errors import AlignMolError
from align_mol.run_folder import RunFolder
from align_mol.storage import Row, Shards, read_json


def suggest(run: str | Path, objective: str, out: str | Path, count: int = 50) -> Path:
    """Write up to `count` pairs, one a prompt, to the new file `out`. Filled in, it is valid as `labels`."""
    folder, out = RunFolder.at(run), Path(out).expanduser()
    names = folder.finished(folder.pseudo_labels)["scales"]
    if objective not in names:
        raise AlignMolError(f"There is no objective '{objective}'. {errors.suggest(objective, names)}")
    if out.exists() or out.suffix.lower() != ".csv":
        raise AlignMolError(f"{out} {'exists already' if out.exists() else 'must end in .csv'}. Choose another file.")
    chosen = heapq.nsmallest(count, _closest_pairs(folder, objective), key=itemgetter(0))
    if not chosen:
        raise AlignMolError("No prompt of the pool has two different replies that are not labeled yet.")
    sheets.write(out, [row for _, row in chosen])
    return out


def _closest_pairs(folder: RunFolder, objective: str) -> Iterator[tuple[float, Row]]:
    file = folder.reward(objective) / "labeled.json"
    labeled = set(read_json(file)) if file.exists() else set()
    for row in Shards(folder.pseudo_labels).rows(["messages", "objectives", "held_out", "candidates", "rewards"]):
        if row["held_out"] or objective not in row["objectives"]:
            continue
        replies = {
            text: reward for text, reward in zip(row["candidates"], row["rewards"][objective], strict=True) if text
        }
        pairs = sorted(combinations(replies, 2), key=lambda pair: abs(replies[pair[0]] - replies[pair[1]]))
        for first, second in pairs:
            if not labeled or pair_key(row["messages"], first, second) not in labeled:
                cells = {"response_0": first, "response_1": second, "winner": ""}
                yield abs(replies[first] - replies[second]), sheets.prompt_cells(row["messages"]) | cells
                break
