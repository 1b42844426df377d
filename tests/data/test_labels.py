import pytest
import tiny

from align_mol import AlignMolError
from align_mol.config import Objective
from align_mol.data.labels import read_labels
from align_mol.data.pairs import Pair


def read(rows, limit=None, seed=0, **options):
    return read_labels(rows, Objective(labels=rows, **options), seed, limit)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


SHAPES = {
    "messages": lambda q: {"prompt": turns(q, "b", "c"), "chosen": "good", "rejected": "bad"},
    "no prompt": lambda q: {"chosen": turns(q, "b", "c", "good"), "rejected": turns(q, "b", "c", "bad")},
    "prompt repeated": lambda q: {
        "prompt": q,
        "chosen": turns(q, "b", "c", "good"),
        "rejected": turns(q, "b", "c", "bad"),
    },
    "replies as messages": lambda q: {
        "prompt": turns(q, "b", "c"),
        "chosen": turns("", "good")[1:],
        "rejected": turns("", "bad")[1:],
    },
    "transcripts": lambda q: {
        side: f"\n\nHuman: {q}\n\nAssistant: b\n\nHuman: c\n\nAssistant: {reply}"
        for side, reply in [("chosen", "good"), ("rejected", "bad")]
    },
    "winner": lambda q: {
        "prompt": f"{q}\n<extra_id_1>Assistant\nb\n<extra_id_1>User\nc",
        "response_0": "good",
        "response_1": "bad",
        "winner": 0,
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_pair_means_the_same(shape):
    labels = read([SHAPES[shape](question) for question in "vwxyz"])
    assert labels.pairs == [Pair(turns(question, "b", "c"), "good", "bad", 1.0) for question in "vwxyz"]


def test_soft_labels_ties_and_skipped_rows():
    rows = tiny.pairs(size=8)
    rows[0]["preference"], rows[1]["preference"], rows[2]["rejected"] = 0.5, "0.8", rows[2]["chosen"]
    labels = read(rows)
    assert [pair.target for pair in labels.pairs] == [0.5, 0.8, 1, 1, 1, 1, 1]
    assert labels.skipped == {"rows with the same reply twice": 1}


def ratings(values=(("low", 0), ("high", 2), ("also high", 2))):
    return [{"prompt": f"q{n}", "response": text, "stars": value} for text, value in values for n in range(20)]


def test_ratings_pair_up_within_prompts_where_they_differ():
    found = {(pair.first, pair.second) for pair in read(ratings(), column="Stars").pairs}
    assert found == {("high", "low"), ("also high", "low")}
    assert {pair.first for pair in read(ratings(), column="stars", minimize=True).pairs} == {"low"}


@pytest.mark.parametrize(
    ("values", "yes_no"),
    [
        ([("a", True), ("b", False)], True),
        ([("a", 5), ("b", 1), ("c", 1)], True),
        ([("a", 1), ("a", 1), ("a", 0), ("b", 0)], True),
        ([("a", 1), ("a", 0), ("b", 0)], False),
        ([("a", 2), ("b", 1), ("c", 0)], False),
    ],
    ids=["true and false", "any two levels", "most raters agree", "raters are split", "three levels"],
)
def test_ratings_of_two_levels_are_yes_and_no(values, yes_no):
    assert read(ratings(values), column="stars").yes_no == yes_no


@pytest.mark.parametrize(("pairs", "yes_no"), [(10, True), (100, False)])
def test_among_several_files_most_pairs_decide_whether_labels_are_yes_and_no(tmp_path, pairs, yes_no):
    rated = [{"prompt": row["prompt"], "response": row["response"], "rating": row["stars"]} for row in ratings()]
    files = [
        tiny.write_jsonl(tmp_path / "a.jsonl", rated),
        tiny.write_jsonl(tmp_path / "b.jsonl", tiny.pairs(size=pairs)),
    ]
    objective = Objective(labels=files)
    assert read_labels(objective.labels, objective, 0).yes_no == yes_no


def test_max_labels_draws_pairs_by_the_seed():
    first, again, other = (read(ratings(), 12, seed, column="stars").pairs for seed in (0, 0, 1))
    assert len(first) == 12
    assert first == again != other


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ratings(), {}, "Set `column` to one of: prompt, response, stars"),
        (ratings([("a", "n/a")]), {"column": "stars"}, "row 1: 'stars' is 'n/a'"),
        (ratings([("a", 1)]), {"column": "stars"}, "0 prompts have a better and a worse"),
        ([{"prompt": "q", "chosen": "a", "rejectd": "b"}], {}, "Did you mean 'rejectd'"),
        ([{"prompt": "q", "chosen": "a", "rejected": None}], {}, "'rejected' has no value"),
        ([{"prompt": "", "chosen": "a", "rejected": "b"}], {}, "no 'prompt'"),
        ([{"prompt": "q", "chosen": "a", "rejected": "b", "preference": 3}], {}, "from 0 to 1"),
        (tiny.pairs(), {"minimize": True}, "Remove `minimize`"),
        ([{"text": "q"}], {}, "Found: text"),
    ],
)
def test_bad_labels_get_their_cause(rows, options, message):
    with pytest.raises(AlignMolError, match=message):
        read(rows, **options)


@pytest.mark.parametrize(
    ("name", "column", "rows"),
    [
        ("hh_transcripts.jsonl", None, 300),
        ("trl_standard.jsonl", None, 100),
        ("trl_conversational.jsonl", None, 60),
        ("helpsteer_ratings.jsonl", "helpfulness", 200),
    ],
)
def test_public_samples_are_read(public_data, name, column, rows):
    labels = read(public_data / "formats" / name, column=column)
    assert labels.rows == rows
    assert len(labels.pairs) > 0.7 * rows
    assert not any("\n\nAssistant:" in pair.first for pair in labels.pairs)
