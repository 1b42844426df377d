import pytest
import tiny
import torch

import align_mol
from align_mol.stages import pseudo_label as stage
from align_mol.storage import Shards


def length(prompts, responses):
    return [len(response.encode()) for response in responses]


def rows_of(config):
    align_mol.pseudo_label(config)
    return Shards(config["output_dir"] / "pseudo_labels").read()


@pytest.fixture
def sampled(config):
    return config | {"prompts": tiny.pool(20, candidates=0), "objectives": {"long": {"function": length}}}


@pytest.fixture
def requests(monkeypatch):
    """What the stage asks the sampler for."""
    seen, sample = [], stage.sample
    monkeypatch.setattr(stage, "sample", lambda *args: seen.extend(args[2]) or sample(*args))
    return seen


def test_hinted_candidates_are_sampled_with_the_hint_and_scored_without(sampled, requests):
    sampled["objectives"]["long"]["hint"] = "HINT"
    network, tokenizer = tiny.model(), tiny.tokenizer()
    for row in rows_of(sampled).values():
        assert row["hinted"] == [False, False, True, True]
        assert "HINT" not in tokenizer.decode(row["prompt_ids"])
        expected = [tiny.plain_log_prob(network, row["prompt_ids"], ids).item() for ids in row["candidate_ids"]]
        assert row["base_log_probs"] == pytest.approx(expected, abs=1e-3)
        assert row["scores"]["long"] == length(None, row["candidates"])
    assert sum(len(r.seeds) for r in requests if "HINT" in tokenizer.decode(r.prompt_ids)) == 40


def test_pairs_of_a_yes_no_objective_count_by_their_chance_to_differ(config):
    config["objectives"]["a"] = {"labels": tiny.yes_no()}
    config["prompts"] = [{"prompt": f"q{n}", "candidates": ["aabaacaa", "baaacaaa", "bccbabcb"]} for n in range(20)]
    rows = rows_of(config).values()
    assert all(list(row["pair_weights"]) == ["a"] for row in rows)
    weights = torch.tensor([row["pair_weights"]["a"] for row in rows])
    both_yes, *differing = weights[:, [0, 0, 1], [1, 2, 2]].mean(0).tolist()
    assert both_yes < 0.6 * min(differing)
    assert both_yes + sum(differing) == pytest.approx(3)


def test_only_what_is_new_is_sampled(sampled, requests):
    def sampled_for(config):
        requests.clear()
        rows = rows_of(config)
        return sum(len(request.seeds) for request in requests), rows

    count, pilot = sampled_for(sampled | {"max_prompts": 8})
    assert count == 32
    count, whole = sampled_for(sampled)
    assert count == 48
    assert all(whole[key]["candidate_ids"] == row["candidate_ids"] for key, row in pilot.items())
    assert sampled_for(sampled | {"tradeoffs": 7})[0] == 0
    sampled["objectives"]["a"] = {"labels": tiny.pairs()}
    count, rows = sampled_for(sampled)
    assert count == 0
    assert all(len(row["rewards"]["a"]) == 4 for row in rows.values())
    assert sampled_for(sampled | {"sampling": {"max_new_tokens": 10, "candidates": 5}})[0] == 20
    for change in {"sampling": {"max_new_tokens": 10, "temperature": 1.1}}, {"dtype": "bfloat16"}, {"seed": 1}:
        assert sampled_for(sampled | change)[0] == 80


def test_the_users_candidates_are_not_sampled_for(config, requests):
    stored = {row["messages"][0]["content"]: row["candidates"] for row in rows_of(config).values()}
    assert stored == {row["prompt"]: list(dict.fromkeys(row["candidates"])) for row in config["prompts"]}
    assert requests == []


@pytest.mark.parametrize("labels", [None, tiny.pairs()], ids=["by spread", "by labels"])
def test_units_do_not_matter(config, labels):
    rewards = []
    for objective in {"function": tiny.counting("a")}, {"function": tiny.counting("a", -1000), "minimize": True}:
        rows = rows_of(config | {"objectives": {"a": objective | {"labels": labels}}})
        rewards.append(torch.tensor([reward for row in rows.values() for reward in row["rewards"]["a"]]))
    torch.testing.assert_close(*rewards)


def test_an_edited_function_file_is_run_again(config, tmp_path):
    config["objectives"] = {"x": {"function": f"{tmp_path}/rewards.py:score"}}
    for letter in "ab":
        (tmp_path / "rewards.py").write_text(f"def score(p, rs):\n    return [r.count('{letter}') for r in rs]\n")
        for row in rows_of(config).values():
            assert row["scores"]["x"] == [text.count(letter) for text in row["candidates"]]


def test_an_edited_helper_module_counts_as_an_edit(config, tmp_path):
    (tmp_path / "rewards.py").write_text("import json, os.path, torch\nfrom letter_helper import score\n")
    config["objectives"] = {"x": {"function": f"{tmp_path}/rewards.py:score"}}
    keys = []
    for letter, unrelated in ("a", "1"), ("a", "2"), ("b", "2"):
        (tmp_path / "letter_helper.py").write_text(f"def score(p, rs):\n    return [r.count('{letter}') for r in rs]\n")
        (tmp_path / "unrelated.py").write_text(unrelated)
        keys.append(align_mol.pseudo_label(config)["fingerprint"])
    assert keys[0] == keys[1] != keys[2]


def test_shortened_prompts_and_cut_replies_are_counted(config):
    config["prompts"] = [{"prompt": "q" * n, "candidates": ["a", "b" * n]} for n in (1, 2, 9, 10, 11, 50)]
    config["objectives"]["b"] |= {"minimize": True, "veto": 9.5}
    found = align_mol.pseudo_label(config | {"max_prompt_tokens": 30})
    assert (found["prompts"], found["prompts_shortened"], found["candidates"]) == (6, 1, 12)
    assert found["share_cut"] == found["share_vetoed"] == 3 / 12
