"""Memory, on large pools and large models. benchmarks/pools.py has the times."""

import tracemalloc

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import align_mol
from align_mol.scratch import DiskDict, DiskSorted
from align_mol.storage import fingerprint, fingerprint_ending_in
from benchmarks.random_model import FIELDS, SIZES

VALUES = st.recursive(st.none() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=4)
CARD = 80e9  # bytes


@given(st.lists(st.tuples(st.sampled_from(["1", "01", "1e0", "a", "B"]), VALUES)))
def test_collections_on_disk_equal_those_in_memory(items):
    assert list(DiskSorted(items)) == sorted(items, key=lambda item: item[0])
    assert DiskSorted(items).distinct_keys() == len(dict(items))
    stored = DiskDict(items)
    assert {key: stored[key] for key in ("1", "01", "1e0", "a", "B", "b") if key in stored} == dict(items)


@given(st.lists(VALUES), st.lists(VALUES))
def test_a_streamed_fingerprint_equals_the_whole_one(items, parts):
    assert fingerprint_ending_in(iter(items), *parts) == fingerprint(*parts, items)


def test_no_stage_holds_the_pool_in_memory(config, tmp_path, monkeypatch):
    """Each prompt has 20 kB of text, of which the model reads the end."""
    monkeypatch.setattr("align_mol.stages.pseudo_label._PROMPTS_PER_SHARD", 8)
    config |= {"max_prompt_tokens": 24, "batch_tokens": 32}
    config["training"] |= {"passes": 0.02, "held_out": 0.01}
    later = [{"role": "assistant", "content": "x" * 20_000}]
    monkeypatch.setattr("align_mol.data.tokens.Chat.fit_prompt", lambda *_: ([1, 5, 6], True))
    peaks = []
    for size in 20, 40, 400:  # the first imports the libraries
        rows = [row | {"prompt": [*tiny.user(row["prompt"]), *later, *tiny.user("y")]} for row in tiny.pool(size)]
        pool = tiny.write_jsonl(tmp_path / "pool.jsonl", rows)
        tracemalloc.start() if size > 20 else None
        align_mol.distill(config | {"prompts": pool, "output_dir": tmp_path / str(size)})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 360 * 20_000 / 10


@pytest.mark.parametrize("size", ["tiny", "8b"])
def test_the_defaults_fit_2000_token_conversations_on_an_80_gb_card(tmp_path, size):
    """The tiny size runs anywhere, and keeps this test working."""
    on_gpu = tiny.DEVICE.type == "cuda"
    if size == "8b" and not (on_gpu and torch.cuda.get_device_properties(0).total_memory >= CARD):
        pytest.skip("needs a GPU with 80 GB")
    shape = dict(zip(FIELDS, SIZES[size], strict=True)) | {"max_position_embeddings": 8192, "initializer_range": 0.02}
    with tiny.DEVICE:
        model = tiny.save(tmp_path / "model", tiny.model(**shape).bfloat16())
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    prompts = [f"{number} {'word ' * 397}" for number in range(150 if size == "8b" else 3)]
    objectives = {name: {"function": tiny.in_range(*ends)} for name, ends in {"lower": "az", "upper": "AZ"}.items()}
    config = {"model": model, "output_dir": tmp_path / "run", "objectives": objectives, "prompts": prompts[1:]}
    config |= {"evaluation": {"prompt_sets": {"test": prompts[:1]}}}
    results = align_mol.run(config | ({} if size == "8b" else {"sampling": {"max_new_tokens": 32}}))
    assert results["pseudo_labels"]["prompts_shortened"] == 0
    assert len(results["evaluation"]["test"]) == 6
    assert not on_gpu or torch.cuda.max_memory_reserved() < CARD
