"""The paper's experiments on a few draws each."""

from importlib import import_module
from pathlib import Path

import pytest
from matplotlib.figure import Figure


@pytest.fixture
def found(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "recipes" / "paper")
    return list(import_module(request.param).run(Figure(), 20 if request.param == "lipschitz" else 3).values())


@pytest.mark.parametrize("found", ["plane", "sparse"], indirect=True)
def test_two_stages_have_the_least_risk(found):
    *others, ours = found
    assert ours < min(others)


@pytest.mark.parametrize("found", ["lipschitz"], indirect=True)
def test_labels_go_further_in_the_small_class(found):
    ratio, *powers = found
    assert ratio > 3
    assert all(power < -0.5 for power in powers)


@pytest.mark.parametrize("found", ["zero_one"], indirect=True)
def test_hard_pseudo_labels_miss_the_weights_for_ever(found):
    assert found == pytest.approx([0.16, 0])
