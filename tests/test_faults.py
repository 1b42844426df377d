import multiprocessing
import random
import resource
import time

import pytest
import tiny
import torch
from safetensors.torch import load_file

import align_mol
from align_mol import AlignMolError
from align_mol.training import loop

# Children start from one process that has the libraries loaded already.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["tiny", "peft", "align_mol.stages.distill", "transformers.models.llama.modeling_llama"]
)


@pytest.fixture
def config(config):
    objectives = {name: {"labels": tiny.pairs(name)} for name in "ab"}
    return config | {"objectives": objectives, "prompts": tiny.pool(150, candidates=0), "batch_tokens": 64}


def adapters(config):
    return {p.parent.name: load_file(p) for p in config["output_dir"].glob("adapters/*/adapter_model.safetensors")}


def unbroken(config):
    config = config | {"output_dir": config["output_dir"].with_name("unbroken")}
    align_mol.distill(config)
    return adapters(config)


def test_a_run_killed_at_twenty_random_moments_ends_like_an_unbroken_one(config):
    """Each life ends at a random time after some random writes, so that the deaths spread over all the stages."""
    chance, seen = random.Random(0), set()
    for _ in range(20):
        writes = PROCESSES.Semaphore(0)
        process = PROCESSES.Process(target=tiny.distill_and_signal_writes, args=(config, writes))
        process.start()
        assert all(writes.acquire(timeout=120) for _ in range(chance.randint(2, 7)))
        time.sleep(chance.uniform(0, 0.02))
        process.kill()
        process.join()
        assert process.exitcode == -9
        seen.add(tuple((config["output_dir"] / part).exists() for part in ("rewards/b", "pseudo_labels")))
    assert seen >= {(True, False), (True, True)}
    align_mol.distill(config)
    assert len(adapters(config)) == 3
    torch.testing.assert_close(adapters(config), unbroken(config), atol=2e-3, rtol=0)
    assert not list(config["output_dir"].rglob(".partial-*"))


@pytest.mark.parametrize("room", [3000, 60_000])
def test_a_full_disk_stops_the_run_and_loses_nothing(config, monkeypatch, room):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with pytest.raises(AlignMolError, match=r"(?i)too large.*Finished work is kept"):
            align_mol.distill(config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    monkeypatch.undo()
    align_mol.distill(config)
    torch.testing.assert_close(adapters(config), unbroken(config), atol=2e-3, rtol=0)


def test_running_out_of_memory_names_the_remedy_and_keeps_the_pseudo_labels(config, monkeypatch):
    monkeypatch.setattr(loop.Trainer, "step", lambda *_: torch.empty(2**58))
    with pytest.raises(AlignMolError, match="Lower batch_tokens"):
        align_mol.distill(config)
    assert (config["output_dir"] / "pseudo_labels" / "summary.json").exists()
