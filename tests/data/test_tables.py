import csv
import json

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from align_mol import AlignMolError
from align_mol.config_types import HubData
from align_mol.data.tables import read_rows

text = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).map(str.strip).filter(bool)
cell = text | st.sampled_from(["NA", "None", "007", "2020-01-02", "a,b;c", '"quoted"', "two\nlines"])
table = st.lists(st.fixed_dictionaries({"prompt": cell, "response": cell}), min_size=1, max_size=4)


@given(table, st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig"]), st.sampled_from(["\n", "\r\n"]))
def test_csv_gives_back_the_text(tmp_path_factory, rows, delimiter, encoding, newline):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator=newline)
        writer.writerows([[], ["Prompt ", " RESPONSE"], *([row["prompt"], row["response"]] for row in rows), ["", ""]])
    assert [row.cells for row in read_rows(path)] == rows


@given(table, st.booleans())
def test_json_gives_back_the_text(tmp_path_factory, rows, by_line):
    path = tmp_path_factory.mktemp("json") / ("rows.jsonl" if by_line else "rows.json")
    parts = [json.dumps(part, ensure_ascii=False) for part in (rows if by_line else [rows])]
    path.write_text("\r\n\r\n".join(parts), encoding="utf-8-sig")
    assert [row.cells for row in read_rows(path)] == rows


def test_parquet_text_memory_and_hub_sources_agree(tmp_path):
    rows = [{"prompt": "one"}, {"prompt": "two"}]
    Dataset.from_list(rows).to_parquet(tmp_path / "hub" / "part" / "train.parquet")
    (tmp_path / "rows.txt").write_text("one\n\ntwo\n")
    hub = HubData(dataset=str(tmp_path / "hub"), data_dir="part")
    for source in (
        tmp_path / "hub/part/train.parquet",
        tmp_path / "rows.txt",
        Dataset.from_list(rows),
        ["one", "two"],
        hub,
    ):
        assert [row["prompt"].strip() for row in read_rows(source)] == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "x"}\n{oops\n', "line 2 is not JSON"),
        ("a.jsonl", b"[1]\n", "line 1: expected named columns"),
        ("a.jsonl", b"\n", "no rows"),
        ("a.csv", b"prompt,response\nwell, hello,there\n", "line 2 has 3 cells"),
        ("a.csv", b'prompt,response\n"open,x\nmore,y\n', "double quotes"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.parquet", b"text", "a.parquet"),
        ("a.docx", b"", "must end in"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AlignMolError, match=message):
        list(read_rows(tmp_path / name))
