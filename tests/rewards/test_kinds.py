import math
import random
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, TrainingArguments

import align_mol
from align_mol import AlignMolError
from align_mol.pipeline import open_job
from align_mol.policy import scoring
from align_mol.rewards.base import Replies
from align_mol.storage import Shards

TEXTS = ["aaaaaaaa", "abcabcab", "cb"]


def only(config, **objective):
    return config | {"objectives": {"x": objective}}


def scores(config, texts=TEXTS, prompt="q"):
    """From a model that is loaded afresh from the run folder."""
    align_mol.train_rewards(config)
    with open_job(config) as job:
        return job.reward_model("x")(Replies(job, [job.chat.exchange(tiny.user(prompt), texts)]))


def classifier(folder, architecture="llama", template=tiny.TEMPLATE, **options):
    network = tiny.model(architecture, AutoModelForSequenceClassification, seed=1, **options)
    return network, tiny.save(folder, network, template)


def test_a_probe_learns_from_pairs_and_beats_length(config):
    config = only(config, labels=tiny.pairs(), test_labels=tiny.pairs(seed=1))
    found = align_mol.train_rewards(config)["x"]
    assert min(found["held_out"]["accuracy"], found["test"]["accuracy"]) > 0.9
    assert found["test"]["log_loss"] < 0.3
    assert found["length_only"]["log_loss"] == pytest.approx(math.log(2))
    assert scores(config).argsort().tolist() == [2, 1, 0]


def test_a_probe_learns_from_ratings_to_minimize(config):
    rows = [
        {"prompt": row["prompt"], "response": c, "as": c.count("a")} for row in tiny.pool() for c in row["candidates"]
    ]
    assert scores(only(config, labels=rows, column="as", minimize=True)).argmin() == 0


@pytest.mark.parametrize("room", [10, 40], ids=["cut", "whole"])
@pytest.mark.parametrize("minimize", [False, True])
def test_a_probe_on_yes_and_no_scores_the_log_odds_of_the_better_answer(config, room, minimize):
    config = only(config, labels=tiny.yes_no(), minimize=minimize) | {"sampling": {"max_new_tokens": room}}
    found = align_mol.train_rewards(config)["x"]
    assert found["yes_no"] and found["held_out"]["accuracy"] > 0.85
    many, few = scores(config, ["aabaacaa", "bccbabcb"], prompt="r99") * (-1 if minimize else 1)
    assert many > 0.5 and few < -0.5


def test_the_same_pairs_without_their_yes_and_no_are_fitted_again(config):
    pairs = tiny.pairs()
    rated = [
        {"prompt": p["prompt"], "response": p[side], "rating": side == "chosen"}
        for p in pairs
        for side in ("chosen", "rejected")
    ]
    found = [align_mol.train_rewards(only(config, labels=labels))["x"] for labels in (rated, pairs)]
    assert [each["yes_no"] for each in found] == [True, False]


@pytest.mark.parametrize("finetune", [None, {"epochs": 6, "learning_rate": 0.005}], ids=["probe", "finetune"])
def test_soft_labels_give_soft_predictions(config, finetune):
    rows = [{"prompt": f"p{n}", "chosen": "bbbb", "rejected": "aaaa", "preference": 0.2} for n in range(60)]
    config = only(config, labels=rows, finetune=finetune)
    better, worse = scores(config, ["aaaa", "bbbb"], prompt="p7")
    assert (better - worse).sigmoid() == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize("backbone", ["policy", "bert"])
def test_a_finetuned_model_learns_and_scores_the_same_when_loaded_again(config, tmp_path, backbone):
    settings = {"epochs": 4, "learning_rate": 0.005}
    if backbone == "bert":
        settings["model"] = classifier(tmp_path / "bert", "bert", None)[1]
    config = only(config, labels=tiny.pairs(size=160), finetune=settings)
    found = align_mol.train_rewards(config)["x"]
    assert found["held_out"]["pairs"] == 32
    assert found["held_out"]["accuracy"] > 0.85
    first = scores(config)
    torch.manual_seed(123)
    torch.testing.assert_close(scores(config), first)


def test_the_other_gpus_that_one_process_can_see_do_not_enlarge_its_steps(config, tmp_path, monkeypatch):
    config = only(config, labels=tiny.pairs(size=160), finetune={"epochs": 2, "learning_rate": 0.01})
    alone, set_up = scores(config), TrainingArguments.__post_init__

    def see_four(arguments):
        set_up(arguments)
        arguments._n_gpu = 4

    monkeypatch.setattr(TrainingArguments, "__post_init__", see_four)
    torch.testing.assert_close(scores(config | {"output_dir": tmp_path / "four"}), alone, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("pad", [0, 2, None], ids=["pad", "pad is end", "no pad"])
def test_a_pretrained_reward_model_renders_for_itself_and_ignores_padding(config, tmp_path, pad):
    template = "{% for m in messages %}[{{ m.content }}]<end>{% endfor %}"
    network, folder = classifier(tmp_path / "rm", template=template, num_labels=1, pad_token_id=pad)
    expected = [
        network(**tiny.tokenizer()(f"[q]<end>[{text}]<end>", return_tensors="pt")).logits.item() for text in TEXTS
    ]
    assert scores(only(config, reward_model=folder)).tolist() == pytest.approx(expected, abs=1e-4)


def test_a_classifier_gives_the_log_odds_of_its_label(config, tmp_path):
    network, folder = classifier(tmp_path / "rm", "bert", None, id2label={0: "fine", 1: "toxic", 2: "spam"})
    chances = [network(**tiny.tokenizer()(text, return_tensors="pt")).logits.softmax(1)[0, 1].item() for text in TEXTS]
    assert scores(only(config, reward_model=folder, label="toxic")).sigmoid().tolist() == pytest.approx(
        chances, abs=1e-5
    )
    with pytest.raises(AlignMolError, match="Did you mean 'toxic'"):
        scores(only(config, reward_model=folder, label="toxc"))


def test_a_long_prompt_gives_way_to_the_reply(config, tmp_path):
    _, folder = classifier(tmp_path / "rm", "bert", None, num_labels=1, max_position_embeddings=40)
    assert len(set(scores(only(config, reward_model=folder), prompt="long " * 100).tolist())) == 3


def test_a_model_with_no_trained_head_is_refused(config, base):
    with pytest.raises(AlignMolError, match=r"lacks score\.weight"):
        scores(only(config, reward_model=base, label=0))


def test_a_function_gets_strings_and_conversations(config):
    seen = []
    conversation = [{"role": "system", "content": "s"}, *tiny.user("u")]
    config = only(config, function=lambda prompts, responses: seen.extend(prompts) or map(len, responses))
    align_mol.pseudo_label(
        config | {"prompts": [{"prompt": p, "candidates": ["a", "bb"]} for p in ("q", conversation)]}
    )
    assert sorted(seen, key=str) == [conversation, conversation, "q", "q"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, r: [1.0], "returned 1 numbers"),
        (lambda p, r: [math.nan] * len(r), "gave nan"),
        (lambda p, r: 1 / 0, "ZeroDivisionError"),
        (lambda p, r: [0.1] * len(r), "the same score"),
    ],
)
def test_a_broken_function_stops_the_run_with_the_cause(config, function, message):
    with pytest.raises(AlignMolError, match=message):
        align_mol.pseudo_label(only(config, function=function))


def test_a_reward_that_is_backwards_stops_the_run_until_minimized(config):
    cost = {"function": tiny.counting("a", -1), "labels": tiny.pairs()}
    with pytest.raises(AlignMolError, match=r"backwards.*`minimize: true`"):
        align_mol.run(only(config, **cost))
    assert align_mol.pseudo_label(only(config, **cost, minimize=True))["scales"]["x"] < 0


def test_random_labels_stop_the_run_every_time(config):
    chance = random.Random(0)
    rows = [{"prompt": f"p{n}", "chosen": tiny.letters(chance), "rejected": tiny.letters(chance)} for n in range(80)]
    for _ in range(2):
        with pytest.raises(AlignMolError, match="no better than chance"):
            align_mol.run(only(config, labels=rows))
    assert not (config["output_dir"] / "pseudo_labels").exists()


def test_a_changed_model_is_scored_again(config, tmp_path):
    _, folder = classifier(tmp_path / "rm", num_labels=1)
    before = align_mol.pseudo_label(only(config, reward_model=folder))["scales"]
    shutil.rmtree(folder)
    classifier(tmp_path / "rm", num_labels=1, initializer_range=0.1)
    assert align_mol.pseudo_label(only(config, reward_model=folder))["scales"] != before


def test_all_four_kinds_in_one_run_in_bfloat16(config, tmp_path):
    config["objectives"] = {
        "probe": {"labels": tiny.pairs("a")},
        "tuned": {"labels": tiny.pairs("b", 160), "finetune": {"epochs": 4, "learning_rate": 0.005}},
        "ready": {"reward_model": classifier(tmp_path / "rm", num_labels=1)[1]},
        "coded": {"function": tiny.counting("c")},
    }
    evaluation = {"prompt_sets": {"test": ["x", "y"]}}
    results = align_mol.run(config | {"dtype": "bfloat16", "prompts": tiny.pool(100), "evaluation": evaluation})
    corners = [found for found in results["adapters"]["tradeoffs"].values() if 1 in found["weights"]]
    assert sum(found["excess_risk"] < found["base_excess_risk"] for found in corners) >= 3
    assert list(results["evaluation"]["test"]["base"]["scores"]) == list(config["objectives"])


@pytest.mark.parametrize(("max_new_tokens", "parts"), [(10, 1), (36, 2)])
def test_a_probe_reads_the_last_token_only_where_replies_have_room_to_end(config, max_new_tokens, parts):
    config |= {"objectives": {"a": {"labels": tiny.pairs("a"), "test_labels": tiny.pairs("a", seed=1)}}}
    config["sampling"]["max_new_tokens"] = max_new_tokens
    assert align_mol.train_rewards(config)["a"]["test"]["log_loss"] < 0.4
    assert len(load_file(config["output_dir"] / "rewards/a/probe.safetensors")["weight"]) == parts * 32


def test_probes_read_a_backbone_once_in_its_own_vocabulary(config, tmp_path, monkeypatch):
    """They score as they would if the backbone were the policy."""
    other = tiny.save(tmp_path / "other", tiny.model("qwen3", seed=1, num_hidden_layers=3), tiny.TEMPLATE[3:])
    scores, read, widths = [], scoring.read, []
    monkeypatch.setattr(
        scoring, "read", lambda policy, *a, **k: widths.append(len(policy.layers)) or read(policy, *a, **k)
    )
    for change, options in ({"model": other}, {}), ({}, {"backbone": other}):
        widths.clear()
        align_mol.pseudo_label(
            config | change | {"objectives": {x: {"labels": tiny.pairs(x), **options} for x in "ab"}}
        )
        scores.append([row["scores"]["a"] for row in Shards(config["output_dir"] / "pseudo_labels").rows()])
    assert widths == [3, 3, 2, 3]  # each objective's labels, then the pool for the base and for both probes
    torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-3)
