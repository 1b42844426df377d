"""Runs on a tiny random model as releases stored them, less their caches and with relative paths. Never rewrite one.

The probes of release 0.1 are on pairs, and those of 0.4 on yes/no labels. Release 0.5 is the first of format 2.
Release 0.7 is the first of format 3, and its probes are on yes/no labels.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import align_mol
from align_mol.run_folder import RunFolder

STORED = Path(__file__).parent


@pytest.fixture(params=["release-0.1", "release-0.4", "release-0.5", "release-0.7"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    shutil.copytree(STORED / "release-0.1" / "model", "model", dirs_exist_ok=True)
    return Path("run")


def test_its_adapters_give_the_same_logits(run):
    model, _ = align_mol.load(run, {"a": 0.3, "b": 0.7}, "cpu")
    logits = model(torch.tensor([[1, 50, 60]])).logits[0, -1, :8]
    assert logits.tolist() == pytest.approx(json.loads(Path("logits.json").read_text()), abs=1e-4)
    assert (align_mol.export(run, {"a": 1}, "exported") / "README.md").exists()
    assert align_mol.suggest(run, "a", "next.csv").exists()


def test_its_probes_give_the_same_scores_and_its_figures_are_brought_up_to_date(run):
    before = RunFolder(run).replies()
    align_mol.evaluate(run)
    for old, new in zip(before, RunFolder(run).replies(), strict=True):
        assert new["replies"] == old["replies"]
        torch.testing.assert_close(new["scores"], old["scores"], atol=1e-3, rtol=1e-3)
    assert align_mol.pick(run, "a")["weights"].keys() == {"a", "b"}
    assert (run / "report.html").exists()


@pytest.mark.parametrize("run", ["release-0.1"], indirect=True)
def test_figures_that_are_too_old_name_the_remedy(run):
    with pytest.raises(align_mol.AlignMolError, match="align-mol evaluate"):
        align_mol.pick(run, "a")


@pytest.mark.parametrize("run", ["release-0.4"], indirect=True)
def test_a_run_takes_the_new_format_only_by_training(run, config):
    align_mol.evaluate(run)
    assert RunFolder(run).manifest()["align_mol_format"] == 1
    align_mol.distill(config | {"output_dir": run})
    assert RunFolder(run).manifest()["align_mol_format"] == 3
    assert list(run.glob("previous/*/adapters/conditioned.safetensors"))
