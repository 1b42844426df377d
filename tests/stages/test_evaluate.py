import json
import shutil
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model

import align_mol
from align_mol import AlignMolError
from align_mol.stages import evaluate as stage


@pytest.fixture
def sampled(monkeypatch):
    """The requests that evaluation samples from now on."""
    requests, roll_out = [], stage.roll_out
    monkeypatch.setattr(stage, "roll_out", lambda *args: requests.extend(args[3]) or roll_out(*args))
    return requests


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def test_the_figures_are_those_of_the_stored_replies_and_follow_the_weights(evaluated):
    results = align_mol.run(evaluated)
    assert results_of(evaluated["output_dir"]) == results
    rows = pq.read_table(evaluated["output_dir"] / "evaluation").to_pylist()
    for name, found in results["evaluation"]["x"].items():
        replies = [r for row in rows if (row["prompt_set"], row["tradeoff"]) == ("x", name) for r in row["replies"]]
        assert len(replies) == 60
        assert found["scores"]["lower"]["mean"] == pytest.approx(fmean(tiny.in_range("a", "z")(None, replies)))
        vetoed = found["violations"]["few"]
        assert (
            vetoed["at_most"]
            > vetoed["mean"]
            == pytest.approx(fmean(n > 6.5 for n in tiny.in_range("A", "z")(None, replies)))
        )
    base, lower, _, few = results["evaluation"]["all sets"].values()
    assert (base["kl"]["mean"], base["win_rates"]["lower"]["mean"]) == (0, 0.5)
    assert lower["win_rates"]["lower"]["mean"] > 0.5 > few["win_rates"]["lower"]["mean"]
    assert few["win_rates"]["few"]["mean"] > 0.5
    assert few["scores"]["few"]["mean"] < base["scores"]["few"]["mean"]
    volume = results["fronts"]["all sets"]["hypervolume"]
    assert volume["low"] < volume["mean"] < volume["high"]
    assert "lower, few" in results["judges"]


def test_another_tradeoff_needs_no_training_and_only_its_own_replies(evaluated, sampled):
    before, already = results_of(evaluated["output_dir"]), len(sampled)
    after = align_mol.run(evaluated | {"tradeoffs": 5})
    assert after["adapters"]["trainings"] == before["adapters"]["trainings"]
    assert len(sampled) - already == 2 * 60


def test_a_new_judge_samples_nothing_and_is_called_independent_only_if_it_is(evaluated, sampled, command, tmp_path):
    run = evaluated["output_dir"]
    (tmp_path / "judge.py").write_text("def length(prompts, responses):\n    return [len(r) for r in responses]\n")
    same = f"objectives.few.judge={{function: '{tmp_path}/rewards.py:letters', minimize: true}}"
    command("evaluate", run, "--set", f"objectives.lower.judge.function={tmp_path}/judge.py:length", "--set", same)
    results = results_of(run)
    assert not sampled
    assert [judge["independent"] for judge in results["judging"].values()] == [True, False]
    assert all(
        row["scores"]["lower"] == [*map(len, row["replies"])] for row in pq.read_table(run / "evaluation").to_pylist()
    )
    warning = "For the scores of few, the reward models that made the pseudo-labels are not independent judges."
    for file in "results.json", "results.csv", "report.html", "adapters/lower-1_few-0/README.md":
        assert warning in (run / file).read_text()
    assert align_mol.pick(run, "lower")["judges"] == warning


def test_a_moved_run_takes_new_prompts_but_not_those_that_it_trained_on(evaluated, command, tmp_path):
    run = evaluated["output_dir"].rename(tmp_path / "moved")
    before = results_of(run)
    file = tiny.write_jsonl(tmp_path / "x.jsonl", [{"prompt": text} for text in ("new", "newer", " Q7")])
    command("evaluate", run, "--prompts", file)
    after = results_of(run)
    assert {title: found["base"]["prompts"] for title, found in after["evaluation"].items()} == {
        "x": 30,
        "y": 30,
        "x-2": 2,
        "all sets": 62,
    }
    assert (after["adapters"], after["evaluation"]["x"]) == (before["adapters"], before["evaluation"]["x"])
    with pytest.raises(AlignMolError, match="trained on every prompt"):
        align_mol.evaluate(run, ["q1", "q2"])
    assert "would change the training" in command("evaluate", run, "--set", "training.beta=1", status=1)


def test_someone_elses_run_executes_nothing_unless_trusted(evaluated, command, tmp_path):
    run = evaluated["output_dir"]
    shutil.rmtree(tmp_path / "state")
    with (tmp_path / "rewards.py").open("a") as file:
        file.write(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    assert "--trust" in command("evaluate", run, status=1)
    align_mol.generate(run, {"lower": 1}, "hi")
    align_mol.export(run, {"lower": 1, "few": 2}, tmp_path / "out")
    align_mol.pick(run, "lower")
    assert not (tmp_path / "ran").exists()
    command("evaluate", run, "--trust")
    assert (tmp_path / "ran").exists()


def test_other_peoples_adapters_are_evaluated_as_ours_are(evaluated, command, tmp_path):
    run, network = evaluated["output_dir"], tiny.model()
    network.name_or_path = "someone/another-model"
    get_peft_model(network, LoraConfig(target_modules=["q_proj"])).save_pretrained(
        tmp_path / "wrong", save_embedding_layers=False
    )
    assert "someone/another-model" in command("evaluate", run, "--adapter", tmp_path / "wrong", status=1)
    copies = {name: align_mol.export(run, {name: 1}, tmp_path / name) for name in ("lower", "few")}
    found = align_mol.evaluate(run, adapters=copies)["x"]
    assert found["lower"]["scores"] == found["lower-1_few-0"]["scores"] != found["few"]["scores"]
    assert found["few"]["kl"]["mean"] == pytest.approx(found["lower-0_few-1"]["kl"]["mean"], rel=1e-3)


@pytest.mark.parametrize("data", ["pool", "labels", "both"])
def test_adapters_are_tested_on_test_labels_whose_prompts_leave_the_pool(config, data):
    tests = tiny.pairs("a", 20, seed=1)
    config["objectives"] = {
        "a": {"labels": tiny.pairs("a"), "test_labels": tests},
        "b": {"labels": tiny.pairs("b", seed=2)},
    }
    config["prompts"] = [*tiny.pool(150), {"prompt": tests[0]["prompt"]}]
    config["training"]["data"] = data
    results = align_mol.run(config)
    assert results["adapters"]["training_prompts"] == {"pool": 135, "labels": 120, "both": 255}[data]
    assert results["pseudo_labels"]["prompts"] == (15 if data == "labels" else 150)
    network, base, chat = align_mol.load(config["output_dir"], {"a": 1})[0], tiny.model(), tiny.chat()

    def score(row, side):
        ids = chat.prompt(tiny.user(row["prompt"])), chat.written(row[side]).ids
        return 0.1 * (tiny.plain_log_prob(network, *ids) - tiny.plain_log_prob(base, *ids)).item()

    margins = torch.tensor([score(row, "chosen") - score(row, "rejected") for row in tests])
    found = results["test_labels"]["a-1_b-0"]["a"]
    assert found["log_loss"] == pytest.approx(-margins.sigmoid().log().mean().item(), abs=1e-4)
    assert found["accuracy"] > 0.8 > results["test_labels"]["a-0_b-1"]["a"]["accuracy"]
