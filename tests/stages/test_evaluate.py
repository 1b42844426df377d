import json
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import tiny
from datasets import Dataset

import align_mol
from align_mol.stages import evaluate as stage


def in_range(low, high):
    return lambda prompts, responses: [sum(low <= letter <= high for letter in response) for response in responses]


@pytest.fixture
def config(config):
    sets = {name: Dataset.from_list(tiny.pool(30, candidates=0, topic=name)) for name in ("x", "y")}
    return config | {
        "prompts": Dataset.from_list(tiny.pool(300, candidates=0)),
        "objectives": {
            "lower": {"function": in_range("a", "z")},
            "few": {"function": in_range("A", "z"), "minimize": True},
        },
        "evaluation": {"prompt_sets": sets, "samples": 2},
    }


def test_the_table_is_the_mean_of_the_stored_replies_and_follows_the_weights(config):
    results = align_mol.run(config)
    assert json.loads((config["output_dir"] / "results.json").read_text()) == results
    rows = pq.read_table(config["output_dir"] / "evaluation").to_pylist()
    for name, found in results["evaluation"]["x"].items():
        replies = [r for row in rows if (row["prompt_set"], row["tradeoff"]) == ("x", name) for r in row["replies"]]
        assert len(replies) == 60
        assert found["scores"]["lower"]["mean"] == pytest.approx(fmean(in_range("a", "z")(None, replies)))
    base, lower, _, few = results["evaluation"]["all sets"].values()
    assert (base["kl"]["mean"], base["win_rates"]["lower"]["mean"]) == (0, 0.5)
    assert lower["win_rates"]["lower"]["mean"] > 0.5 > few["win_rates"]["lower"]["mean"]
    assert few["win_rates"]["few"]["mean"] > 0.5
    assert few["scores"]["few"]["mean"] < base["scores"]["few"]["mean"]


def test_another_tradeoff_needs_no_training_and_only_its_own_replies(config, monkeypatch):
    config["max_prompts"] = 20
    before = align_mol.run(config)
    sampled, roll_out = [], stage.roll_out
    monkeypatch.setattr(stage, "roll_out", lambda *args: sampled.extend(args[3]) or roll_out(*args))
    after = align_mol.run(config | {"tradeoffs": 5})
    assert after["adapters"]["trainings"] == before["adapters"]["trainings"]
    assert len(sampled) == 2 * 60
