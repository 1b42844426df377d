"""Files and rows as other tools write them."""

import csv
import gzip
import json
from datetime import datetime

import pytest
import tiny
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

import align_mol
from align_mol import AlignMolError, load_config
from align_mol.config import Objective
from align_mol.data.candidates import candidates_for
from align_mol.data.conversations import prompt_in
from align_mol.data.inputs import read_inputs
from align_mol.data.labels import read_labels
from align_mol.data.pairs import number_in, openings
from align_mol.data.tables import Row, read_rows

ROWS = [
    {"prompt": "one, two", "response": "NA"},
    {"prompt": "three", "response": "42"},
    {"prompt": "4", "response": "2020-01-02"},
]
CSV = 'Prompt;Response\r\none, two;NA\r\n;\r\nthree;"42"\r\n4;2020-01-02\r\n'


def workbook(path, **sheets):
    book = Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


CELLS = [
    ["Labels, March"],
    [],
    [" Prompt", "RESPONSE"],
    ["one, two", "NA"],
    [],
    ["three", 42.0],
    [4, datetime(2020, 1, 2)],
]
WRITERS = {
    "title.csv": lambda path: path.write_text(f"Labels, by prompt, March;\n\n{CSV}"),
    "sep.csv": lambda path: path.write_text(f"sep=;\n{CSV}"),
    "rows.CSV.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode("utf-8-sig"))),
    "keyed.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "lines.json": lambda path: tiny.write_jsonl(path, ROWS),
    "book.xlsx": lambda path: workbook(path, notes=[["Read me"]], labels=CELLS),
    "saved": lambda path: Dataset.from_list(ROWS).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_gives_the_same_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert [row.cells for row in read_rows(tmp_path / name)] == ROWS


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.xlsx", lambda path: workbook(path, train=CELLS, test=CELLS), "sheets train, test"),
        ("a.xlsx", lambda path: workbook(path, rows=[["prompt"], ["#NAME?"]]), "A2 holds the error"),
        ("a.xlsx", lambda path: path.write_text("text"), "not a zip file"),
        ("a.json", lambda path: path.write_text(json.dumps({"train": ROWS, "test": ROWS})), "several keys"),
        ("a.jsonl.gz", lambda path: path.write_bytes(gzip.compress(b'"q"\n' * 99)[:-9]), "ended before"),
        ("a.txt.gz", lambda path: path.write_bytes(gzip.compress(b"q" * 2**25, 1)), "line 1 is longer than the limit"),
        ("a.txt", lambda path: path.write_text("ok\n" + "q" * 2**20), "line 2.*longer than the limit"),
        ("splits", lambda path: DatasetDict(train=Dataset.from_list(ROWS)).save_to_disk(path), "splits train"),
        ("a.csv", lambda path: path.write_text("title\nprompt,response\na,b,c\n"), "line 3 has 3 cells"),
    ],
)
def test_an_unclear_or_broken_file_gets_its_cause(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(AlignMolError, match=message):
        [prompt_in(row) for row in read_rows(tmp_path / name)]


def test_several_files_other_names_and_logged_replies(config, tmp_path):
    for part in "ab":
        (tmp_path / f"{part}.csv").write_text(f"Export\nQuestion,Answer\n{part}1,x\n{part}2,y\n")
    (tmp_path / "one.csv").write_text("prompt\nwell, hello\nagain\n")
    source = {"path": tmp_path / "*.csv", "columns": {"prompt": "question", "response": "answer"}}
    with pytest.raises(AlignMolError, match=r"one\.csv.*`columns` names 'question'"):
        read_inputs(load_config(config | {"prompts": source}))
    source |= {"path": [tmp_path / "a.csv", tmp_path / "b.csv"], "reply_is_candidate": True}
    loaded = load_config(config | {"prompts": source})
    found = {p.messages[0]["content"]: [c.text for c in candidates_for(p, loaded)] for p in read_inputs(loaded).pool}
    assert found == {f"{part}{n}": [text, None, None, None, None] for part in "ab" for n, text in ((1, "x"), (2, "y"))}
    assert (
        align_mol.pseudo_label(config | {"prompts": source, "objectives": {"x": {"function": tiny.counting("x")}}})[
            "candidates"
        ]
        == 20
    )
    listed = read_inputs(load_config(config | {"prompts": [str(tmp_path / "one.csv")]})).pool
    assert {prompt.messages[0]["content"] for prompt in listed} == {"well, hello", "again"}


WITH_SYSTEM = [{"role": "system", "content": "s"}, *tiny.user("do\n\nthis")]


@pytest.mark.parametrize(
    "cells",
    [
        {"system": "s", "instruction": "do", "input": "this", "output": "done"},
        {
            "conversations": [
                {"from": f, "value": v} for f, v in [("system", "s"), ("human", "do\n\nthis"), ("gpt", "x")]
            ]
        },
        {"messages": json.dumps(WITH_SYSTEM)},
        {
            "messages": [
                {"role": "developer", "content": "s"},
                {"role": "user", "content": [{"type": "text", "text": "do\n\nthis"}]},
            ]
        },
    ],
)
def test_every_shape_of_prompt_means_the_same(cells):
    assert prompt_in(Row("", cells)) == WITH_SYSTEM


def test_tool_calls_and_their_results_become_text():
    calls = [{"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}]
    log = [*tiny.user("sum?"), {"role": "assistant", "content": None, "tool_calls": calls}]
    log += [{"role": "tool", "content": 0}, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "7"}]
    assert prompt_in(Row("", {"messages": log}))[1:] == [
        {"role": "assistant", "content": '<tool_call>\n{"name": "add", "arguments": "{}"}\n</tool_call>'},
        {"role": "user", "content": "<tool_response>\n0\n</tool_response>\n<tool_response>\n7\n</tool_response>"},
    ]


@given(st.integers(-9999, 9999))
def test_decimal_commas_are_points(hundredths):
    assert number_in(Row("", {"x": f"{hundredths / 100:.2f}".replace(".", ",")}), "x") == hundredths / 100


def test_a_comma_that_may_mark_thousands_is_refused():
    assert number_in(Row("", {"x": "0,125"}), "x") == 0.125
    with pytest.raises(AlignMolError, match="decimals or thousands"):
        number_in(Row("", {"x": "1,250"}), "x")


def test_thumbs_fit_a_probe_and_no_conversation_is_in_two_groups(config, tmp_path):
    rows = [
        (f"q{n}", row[side], side == "chosen")
        for n, row in enumerate(tiny.pairs("a", 150))
        for side in [("chosen", "rejected")[n % 3 == 0]]
    ]
    with (tmp_path / "thumbs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion", "label"), *rows])
    labels = read_labels(tmp_path / "thumbs.csv", Objective(labels="thumbs.csv"), 0)
    groups = {
        group: openings(pair for pair in labels.pairs if pair.group == group)
        for group in {p.group for p in labels.pairs}
    }
    assert (labels.shape, sum(map(len, groups.values())), len(openings(labels.pairs))) == ("thumbs", 150, 150)
    found = align_mol.train_rewards(config | {"objectives": {"a": {"labels": tmp_path / "thumbs.csv"}}})
    assert found["a"]["held_out"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("helpsteer_ratings.jsonl", 200),
        ("hh_transcripts.jsonl", 300),
        ("sharegpt_pairs.json", 60),
        ("thumbs.json", 60),
        ("trl_conversational.jsonl", 60),
        ("trl_standard.jsonl", 100),
    ],
)
def test_real_samples_pass_check_and_reach_a_reward_model(config, public_data, name, rows):
    file = public_data / "formats" / name
    config |= {
        "objectives": {"a": {"labels": file, "column": "helpfulness" if "ratings" in name else None}},
        "prompts": file,
    }
    found = align_mol.check(config | {"max_prompt_tokens": 600})["objectives"]["a"]
    assert found["rows"] == rows
    assert found["pairs"] > rows / 2
    try:
        align_mol.train_rewards(config | {"max_prompt_tokens": 600})
    except AlignMolError as error:
        assert "no better than chance" in str(error)
    assert (config["output_dir"] / "rewards" / "a" / "probe.safetensors").exists()
