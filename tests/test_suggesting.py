import csv

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import align_mol
from align_mol.data import sheets
from align_mol.data.inputs import read_inputs
from align_mol.data.tables import read_rows


def fill_in(file, winners, delimiter=","):
    """As a spreadsheet saves it: few quotes, and perhaps semicolons."""
    with file.open(encoding="utf-8-sig", newline="") as opened:
        rows = list(csv.DictReader(opened))
    for row, winner in zip(rows, winners, strict=False):
        row["winner"] = winner
    with file.open("w", encoding="utf-8-sig", newline="") as opened:
        writer = csv.DictWriter(opened, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


@given(st.lists(st.sampled_from(tiny.HOSTILE) | st.text(min_size=1), min_size=1))
def test_our_csv_comes_back_unchanged_and_holds_no_formula(tmp_path_factory, texts):
    file = tmp_path_factory.mktemp("sheet") / "sheet.csv"
    sheets.write(file, [{"text": text} for text in texts])
    assert [row["text"] for row in read_rows(file)] == texts
    with file.open(encoding="utf-8-sig", newline="") as opened:
        assert all(text[0].isalpha() or text[0] == "'" for text, _ in csv.reader(opened))


def test_the_least_sure_pairs_come_first(config, command, tmp_path):
    config["prompts"] = [{"prompt": f"q{n}", "candidates": ["a" * 9, "b" + "a" * n, "b", ""]} for n in (3, 1, 4, 2)]
    align_mol.pseudo_label(config)
    command("suggest", config["output_dir"], "--objective", "a", "--out", tmp_path / "next.csv", "--count", 2)
    pairs = [(row["response_0"], row["response_1"]) for row in read_rows(tmp_path / "next.csv")]
    assert len(pairs) == 2
    assert pairs == sorted(pairs)
    assert all(len(first) <= 4 and second == "b" for first, second in pairs)
    assert "exists already" in command(
        "suggest", config["output_dir"], "--objective", "a", "--out", tmp_path / "next.csv", status=1
    )


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_the_filled_file_joins_the_first_labels(config, tmp_path, delimiter):
    ratings = [
        {"prompt": row["prompt"], "response": row[side], "cost": cost}
        for row in tiny.pairs("a")
        for cost, side in enumerate(("chosen", "rejected"))
    ]
    first, second = tiny.write_jsonl(tmp_path / "first.jsonl", ratings), tmp_path / "second.csv"
    objective = config["objectives"]["a"] = {"labels": first, "column": "cost", "minimize": True, "max_labels": 50}
    turns = [{"role": "assistant", "content": "'yes"}, *tiny.user("=1")]
    pool = [tiny.user(text) + turns * (n % 2) for n, text in enumerate(tiny.HOSTILE)]
    config["prompts"] = [{"messages": messages, "candidates": tiny.HOSTILE[3:5]} for messages in pool]
    config["sampling"]["max_new_tokens"] = 64
    align_mol.pseudo_label(config)
    fill_in(align_mol.suggest(config["output_dir"], "a", second), ["0", "1", "0.5", "1"], delimiter)

    objective["labels"] = [first, second]
    labels = read_inputs(align_mol.load_config(config)).labels["a"]
    assert labels.skipped == {"rows with no winner yet": 2}
    assert [pair[1:] for pair in labels.pairs[50:]] == [(*tiny.HOSTILE[3:5], target) for target in (1, 0, 0.5, 0)]
    assert all(pair.prompt in pool for pair in labels.pairs[50:])
    align_mol.pseudo_label(config)
    assert len(list(read_rows(align_mol.suggest(config["output_dir"], "a", tmp_path / "third.csv")))) == 2
