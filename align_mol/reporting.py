"""Writing a run's results: results.json, and from it the page, the picture, the table and the model cards."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from align_mol.data import sheets
from align_mol.errors import AlignMolError
from align_mol.report.cards import card
from align_mol.run_folder import RunFolder
from align_mol.storage import Row, atomic, read_json, write_json, write_text


def publish(folder: RunFolder, results: dict[str, Any], rows: list[Row]) -> None:
    page, picture, table = folder.reports
    if page.exists() and folder.results.exists() and read_json(folder.results) == results:
        return
    for old in folder.reports:
        old.unlink(missing_ok=True)
    write_json(folder.results, results)
    write_cards(folder, results)
    if results["evaluation"]:
        from align_mol.report.plots import front_picture

        sheets.write(table, list(_table(results)))
        with atomic(picture) as draft:
            front_picture(results).savefig(draft, dpi=120)
    _write_page(folder, results, rows, page)  # last, since it marks the others as done


def report_page(run: str | Path, out: str | Path, text: bool = True) -> Path:
    """Write the run's report to a new file. Without `text` it holds no prompt and no reply."""
    folder, out = RunFolder.at(run), Path(out).expanduser()
    if out.exists():
        raise AlignMolError(f"{out} exists already. Choose a new file.")
    _write_page(folder, folder.evaluated(), folder.replies() if text else [], out)
    return out


def _write_page(folder: RunFolder, results: dict[str, Any], rows: list[Row], out: Path) -> None:
    from align_mol.report.page import render

    write_text(out, render(folder.path.name, results, rows))


def write_cards(folder: RunFolder, results: dict[str, Any], only_missing: bool = False) -> None:
    for name, tradeoff in results["adapters"]["tradeoffs"].items():
        file = folder.adapters / name / "README.md"
        if not (only_missing and file.exists()):
            write_text(file, card(results, tradeoff["weights"]))


def _flat(name: str, value: Any) -> Row:
    if not isinstance(value, dict):
        return {name: value}
    parts = [
        _flat(name if key == "mean" else f"{name}.{key}".lstrip("."), v) for key, v in value.items() if key != "margin"
    ]
    return {column: cell for part in parts for column, cell in part.items()}


def _table(results: dict[str, Any]) -> Iterator[Row]:
    adapters = results["adapters"]
    for title, figures in results["evaluation"].items():
        for name, found in figures.items():
            weights = adapters["tradeoffs"].get(name, {}).get("weights") or [None] * len(adapters["objectives"])
            row = {
                "prompt_set": title,
                "tradeoff": name,
                "weights": dict(zip(adapters["objectives"], weights, strict=True)),
            }
            row |= found | {"dominated": name in results["fronts"][title]["dominated"]}
            yield _flat("", row | {"test_labels": results["test_labels"].get(name, {}), "judges": results["judges"]})
