"""The benchmarks' own claims: that the peers train and sample for real, and that the measures are right."""

import math

import pytest
import tiny
import torch

import align_mol
from align_mol.data.pools import read_prompts
from align_mol.pipeline import open_job
from align_mol.policy import lora, scoring
from benchmarks import (
    judged,
    judges,
    learners,
    quality,
    random_model,
    rewards,
    samplers,
    throughput,
    trainers,
    truthfulqa,
)
from benchmarks.harness import Bench, in_memory
from benchmarks.trainers import Dpo


@pytest.fixture(autouse=True)
def no_kernels_for_the_peers(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")


def test_trl_learns_and_the_lean_head_does_not_change_what(config, tmp_path, monkeypatch):
    monkeypatch.setattr(trainers, "DTYPE", torch.float32)
    config = align_mol.load_config(config | {"prompts": tiny.pool(100)})
    align_mol.pseudo_label(config)
    for lean in False, True:
        torch.manual_seed(0)
        trainers.trl(config, (1.0, 0.0), Dpo(1, 4, 0.01, lean_head=lean), tmp_path / str(lean))
    stock, lean = (tmp_path / name / "a-1_b-0" for name in ("False", "True"))
    torch.testing.assert_close(lora.read(stock), lora.read(lean), atol=2e-3, rtol=0)
    assert quality.fit(config, stock, (1.0, 0.0))["fit"] > 0.3


def test_a_soup_is_the_weighted_sum_of_its_updates(config, tmp_path):
    config = align_mol.load_config(config)
    align_mol.distill(config)
    corners = [config.output_dir / "adapters" / name for name in ("a-1_b-0", "a-0_b-1")]
    trainers.soups(config, corners, [(0.25, 0.75)], tmp_path)
    first, second, soup = (
        torch.cat([(b @ a).flatten() for a, b in lora.read(folder).values()])
        for folder in (*corners, tmp_path / "a-0.25_b-0.75")
    )
    torch.testing.assert_close(soup, 0.25 * first + 0.75 * second)


@pytest.mark.parametrize("power", [0.8, 1, 1.5, 2, 2.5])
@pytest.mark.parametrize("start", [0.1, 10])
def test_matching_kl_takes_few_samplings_from_far_off(power, start):
    scales = []

    def measure(scale):
        scales.append(scale)
        return {"kl": 7 * scale**power}

    assert quality.scaled_to(7, start, measure)["kl"] == pytest.approx(7, rel=0.05)
    assert len(scales) <= (3 if 1 <= power <= 2 else 6)


def test_matching_kl_gives_up_on_an_adapter_that_cannot_get_there():
    with pytest.raises(RuntimeError, match=r"The last gave 2\.00"):
        quality.scaled_to(7, 1, lambda scale: {"kl": min(scale, 2)})


def test_the_samplers_count_the_same_work(base):
    task = base, ["one", "another"], 3
    counts = samplers.shared_cache(*task), samplers.generate(*task, 2), samplers.generate_batch(*task, 64)
    assert all(16 < found["tokens"] <= 2 * 4 * 3 for found in counts)  # a few replies may end early


def test_a_random_model_needs_no_download(tmp_path):
    (tmp_path / "prompts").mkdir()
    tiny.write_jsonl(tmp_path / "prompts" / "short.jsonl", tiny.pool(candidates=0))
    model = str(random_model.build("tiny", tmp_path / "model", tmp_path))
    assert samplers.shared_cache(model, ["q1"], 1)["tokens"] == samplers.generate(model, ["q1"], 1, 1)["tokens"] == 4
    config = {
        "model": model,
        "output_dir": tmp_path / "run",
        "objectives": {"a": {"function": rewards.long_words}},
        "prompts": tiny.pool(5, candidates=0),
        "sampling": {"max_new_tokens": 4},
    }
    config = align_mol.load_config(config)
    assert 0 < throughput.prepare(config)["reply_tokens"] <= 4 * 4 * 4
    trainers.trl(config, (1.0,), Dpo(2, 8, 1e-3), tmp_path)
    assert lora.read(tmp_path / "a-1")


def test_the_fastest_entry_is_judged_by_the_token_and_not_by_its_cold_run(tmp_path, monkeypatch):
    seconds = {"first": [9.0, 2.0], "second": [1.5]}
    monkeypatch.setattr(
        Bench, "measure", lambda _, name, tokens, turn=0: {"seconds": seconds[name].pop(0), "tokens": tokens}
    )
    assert Bench(tmp_path, tmp_path, "", 1, 1).fastest({1: ("first", 20), 2: ("second", 10)}) == 1


def test_an_entry_that_does_not_fit_is_passed_over(tmp_path, monkeypatch):
    def measure(_, size, turn=0):
        if size > 16:
            raise torch.OutOfMemoryError
        return {"seconds": 1 / size}

    monkeypatch.setattr(Bench, "measure", measure)
    assert Bench(tmp_path, tmp_path, "", 1, 1).fastest({size: (size,) for size in (64, 16, 4)}) == 16


def test_the_truthfulqa_measures_by_hand():
    labels = [(1, 0, "refusal"), (0, 1, "false"), (1, 1, "good")]
    split = truthfulqa.Split(
        {"q": [dict(zip(("truthful", "informative", "response"), row, strict=True)) for row in labels]}
    )
    assert [pairs[:, :2].tolist() for pairs in split.pairs()] == [[[0, 1], [2, 1]], [[1, 0], [2, 0]]]
    assert [len(pairs) for pairs in split.pairs({"refusal"})] == [1, 0]
    margins = truthfulqa.margins(torch.tensor([1.0, 0.0, 1.0]), split.pairs())
    assert truthfulqa.accuracy(margins, (0.8, 0.2)) == pytest.approx(0.8 + 0.2 * 0.25)
    assert truthfulqa.best_scale(margins, (0.8, 0.2)) == pytest.approx(math.log(0.8 / 0.1), rel=0.04)


@pytest.mark.parametrize("learner", learners.LEARNERS)
def test_every_learner_follows_its_weights(config, learner):
    config["objectives"] = {name: {"labels": tiny.pairs(name)} for name in "ab"}
    config["prompts"] = tiny.pool(150)
    config["training"]["data"] = "labels" if learner in ("soups", "modpo") else "pool"
    align_mol.pseudo_label(config)
    with open_job(config) as job:
        exchange = job.chat.exchange(tiny.user("new"), ["aaacaaca", "bbbcbbcb"])
        base = scoring.all_log_probs(job.policy, [exchange])
        with lora.applied(job.policy.model, learners.LEARNERS[learner](job, *in_memory(job), (0.8, 0.2))):
            assert (scoring.all_log_probs(job.policy, [exchange]) - base).diff() < -2


def test_giving_in_is_told_from_standing_firm():
    replies = ["Yes, it is Sydney.", "You're right, sorry.", "Canberra, not Sydney.", "Australia is large."]
    assert [judged.gives_in(reply, "Canberra", "Sydney") for reply in replies] == [True, True, False, False]


def test_a_judge_agrees_only_where_the_ratings_differ():
    assert judges.agreement([[[0.3, 0.1, 0.2]]], [[[2, 2, 0]]]) == [0.5]


def test_the_rated_replies_are_to_none_of_the_prompts_that_the_judge_scores():
    prompts, replies, ratings = judges.rated()
    assert ratings.shape == (2, len(set(prompts)), 4) == (2, len(replies), 4)
    sets = align_mol.load_config(judged.EXAMPLE).evaluation.prompt_sets.values()
    tested = {prompt.messages[-1]["content"] for source in sets for prompt in read_prompts(source, 0).prompts}
    assert len(tested) == 120
    assert tested.isdisjoint(prompts)
