import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from align_mol import AlignMolError, load_config
from align_mol.data.candidates import candidates_for
from align_mol.data.inputs import read_inputs
from align_mol.data.pools import read_prompts


def texts(prompts):
    return [prompt.messages[-1]["content"] for prompt in prompts]


@given(st.permutations([f"q{number}" for number in range(12)]), st.integers(1, 11))
def test_a_pilot_is_the_start_of_the_whole_pool_in_any_file_order(rows, limit):
    assert texts(read_prompts(rows + rows, 0, limit).prompts) == texts(read_prompts(sorted(rows), 0).prompts)[:limit]


def test_repeats_are_counted_and_their_candidates_kept():
    pool = read_prompts(
        [{"prompt": "q", "candidates": ["a", "b"]}, {"messages": tiny.user("q "), "candidates": ["b", "c"]}], 0
    )
    assert [prompt.candidates for prompt in pool.prompts] == [["a", "b", "c"]]
    assert pool.skipped == {"repeated prompts": 1}


def test_evaluation_prompts_leave_the_pool(config):
    pool = read_inputs(load_config(config | {"evaluation": {"prompt_sets": {"test": ["Q3 ", "other"]}}})).pool
    assert len(pool) == 39
    assert "q3" not in texts(pool)


def test_each_pool_has_a_held_out_slice_that_keeps_conversations_whole(config):
    later = [{"role": "assistant", "content": "x"}, *tiny.user("more")]
    config["objectives"]["b"]["prompts"] = [
        {"messages": tiny.user(f"b{n}") + tail} for n in range(5) for tail in ([], later)
    ]
    prompts = read_inputs(load_config(config)).pool
    held = {
        name: [p.messages[0]["content"] for p in prompts if p.held_out and p.objectives == (name,)] for name in "ab"
    }
    assert len(held["a"]) == 4
    assert len(held["b"]) == 2
    assert len(set(held["b"])) == 1


def test_a_single_candidate_is_refused(config):
    with pytest.raises(AlignMolError, match="one distinct candidate"):
        read_inputs(load_config(config | {"prompts": tiny.pool(candidates=1)}))


def test_hints_take_some_of_the_candidates(config):
    config["objectives"]["a"]["hint"] = "be a"
    (prompt,) = read_prompts(["q"], 0).prompts
    assert [candidate.hint for candidate in candidates_for(prompt, load_config(config))] == ["", "", "be a", "be a"]
