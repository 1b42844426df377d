import json

import numpy as np
import pytest

import align_mol
from align_mol import AlignMolError, NoTradeoffError
from align_mol.core import tradeoffs
from align_mol.run_folder import RunFolder
from align_mol.storage import Shards, write_json


def simulated(folder, wins, vetoed):
    """A run folder with wins [M, P, 2] of 0 or 1 against the base, and vetoes [M, P] on the second objective."""
    run = RunFolder(folder)
    run.claim()
    points = {tradeoffs.label(point, "ab"): {"weights": point} for point in tradeoffs.grid(2, len(wins))}
    adapters, judging = {"objectives": ["a", "b"], "tradeoffs": points}, {"a": {"direction": 1}, "b": {"direction": -1}}
    write_json(run.results, {"adapters": adapters, "judging": judging, "judges": "Simulated.", "fronts": {}})
    sides = zip(["base", *points], [np.full_like(wins[0], 0.5, float), *wins], [0 * vetoed[0], *vetoed], strict=True)
    rows = [
        {
            "prompt_set": "s",
            "tradeoff": name,
            "key": str(p),
            "scores": {"a": [a], "b": [-b]},
            "violations": {"b": [bool(flags[p])]},
        }
        for name, scores, flags in sides
        for p, (a, b) in enumerate(scores.astype(float).tolist())
    ]
    Shards(run.evaluation).append(rows, "replies")
    return folder


@pytest.fixture
def run(tmp_path):
    rates, places = np.array([[0.9, 0.2], [0.85, 0.63], [0.7, 0.75], [0.3, 0.9], [0.1, 0.95]]), np.arange(100)
    return simulated(
        tmp_path / "run", places[:, None] < 100 * rates[:, None], places < np.array([[30], [20], [3], [0], [0]])
    )


@pytest.mark.parametrize(
    ("question", "weight"),
    [
        ({"maximize": "a"}, 1),
        ({"maximize": "a", "at_least": {"b": 0.5}}, 0.75),
        ({"maximize": "a", "at_least": {"b": 0.6}}, 0.5),  # 63 of 100 is above 0.6, but not surely
        ({"maximize": "a", "at_most": {"b": 0.05}}, 0.25),
        ({"rule": "worst-case"}, 0.5),
        ({"rule": "knee"}, 0.75),
    ],
)
def test_picks(run, question, weight):
    assert align_mol.pick(run, **question)["weights"] == {"a": weight, "b": 1 - weight}


def test_the_command_prints_weights_or_says_what_came_closest(run, command):
    assert command("pick", run, "--maximize", "a", "--at-least", "b=0.6") == "a=0.5,b=0.5\n"
    assert json.loads(command("pick", run, "--rule", "knee", "--json"))["tradeoff"] == "a-0.75_b-0.25"
    near = command("pick", run, "--maximize", "a", "--at-least", "a=0.75", "--at-least", "b=0.58", status=1)
    assert "closest is a-0.75_b-0.25" in near
    assert "could settle it" in near
    assert "would not help" in command("pick", run, "--maximize", "a", "--at-least", "a=0.85,b=0.85", status=1)


@pytest.mark.parametrize(
    "question",
    [
        {},
        {"maximize": "c"},
        {"rule": "elbow"},
        {"maximize": "a", "at_most": {"a": 0.1}},
        {"maximize": "a", "at_least": {"b": 60}},
    ],
)
def test_unclear_questions_are_refused(run, question):
    with pytest.raises(AlignMolError) as refusal:
        align_mol.pick(run, **question)
    assert not isinstance(refusal.value, NoTradeoffError)


def test_floors_hold_at_their_rate_where_the_tempting_trade_offs_just_miss(tmp_path):
    truth, chance, picks = np.array([[0.9, 0.595]] * 4 + [[0.5, 0.95]]), np.random.default_rng(0), []
    for trial in range(150):
        run = simulated(tmp_path / str(trial), chance.random((5, 60, 2)) < truth[:, None], np.zeros((5, 60)))
        picks.append(align_mol.pick(run, "a", {"b": 0.6}, confidence=0.8)["weights"]["b"])
    assert 0 < np.mean(np.array(picks) < 1) <= 0.2
