import json
import multiprocessing
import random
import resource
import time

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import align_mol
from align_mol import AlignMolError
from align_mol.policy import scoring
from align_mol.rewards.reward_trainer import SoftRewardTrainer
from align_mol.stages import evaluate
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
    monkeypatch.setattr("align_mol.checkpoint.SECONDS_BETWEEN_SAVES", 0)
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


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_earlier_adapters(config):
    align_mol.distill(config)
    before = adapters(config)
    config["training"]["learning_rate"] = 1e30
    with pytest.raises(AlignMolError, match="not finite"):
        align_mol.distill(config)
    torch.testing.assert_close(adapters(config), before, atol=0, rtol=0)


def interrupt(monkeypatch, owner, name, at):
    """Ctrl-C at one call of a function. Returns the list that counts the calls."""
    calls, function = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == at:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(
    ("options", "owner", "name", "total"),
    [({}, scoring, "read", 6), ({"finetune": {"learning_rate": 0.01}}, SoftRewardTrainer, "compute_loss", 12)],
    ids=["probe", "fine-tuned"],
)
def test_an_interrupted_fit_goes_on_where_it_stopped(config, monkeypatch, options, owner, name, total):
    monkeypatch.setattr("align_mol.rewards.base._PIECE", 10)
    monkeypatch.setattr("align_mol.checkpoint.SECONDS_BETWEEN_SAVES", 0)
    config["objectives"] = {"a": {"labels": tiny.pairs(), **options}}
    expected = align_mol.train_rewards(config | {"output_dir": config["output_dir"].with_name("unbroken")})
    calls = interrupt(monkeypatch, owner, name, at=5)
    with pytest.raises(KeyboardInterrupt):
        align_mol.train_rewards(config)
    assert align_mol.train_rewards(config) == expected
    assert len(calls) == total + 1
    assert not list(config["output_dir"].glob("cache/fitting-*"))


def test_an_interrupted_evaluation_samples_only_the_rest(config, monkeypatch):
    monkeypatch.setattr(evaluate, "_CHUNK", 4)
    config["evaluation"] = {"prompt_sets": {"test": list("wxyz")}}
    calls = interrupt(monkeypatch, evaluate, "roll_out", at=3)
    with pytest.raises(KeyboardInterrupt):
        align_mol.run(config)
    assert len(align_mol.evaluate(config)["test"]) == 4
    assert len(calls) == 4 + 1


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """A module that can be imported, and fails the test if it is."""
    code = f"open({str(tmp_path / 'executed')!r}, 'w').close()"
    (tmp_path / "trap.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    yield code
    assert not (tmp_path / "executed").exists()


def test_a_models_pickles_and_code_are_refused(config, tmp_path, trap):
    config["model"] = tiny.save(folder := tmp_path / "model", tiny.model())
    (folder / "model.safetensors").rename(tmp_path / "weights")
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(AlignMolError, match="safetensors"):
        align_mol.distill(config)
    (tmp_path / "weights").rename(folder / "model.safetensors")
    (folder / "own.py").write_text(trap)
    edit(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    with pytest.raises(AlignMolError, match="custom code"):
        align_mol.distill(config)


def test_no_kernels_are_fetched_from_the_hub(config, monkeypatch):
    fetched = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: fetched.append(model))
    config["objectives"]["b"]["finetune"] = {"learning_rate": 0.01}
    align_mol.distill(config)
    align_mol.load(config["output_dir"], {"a": 1})
    assert not fetched
    AutoModelForCausalLM.from_pretrained(config["model"])
    assert fetched


def test_opening_someones_run_executes_nothing_from_it(config, tmp_path, trap):
    align_mol.distill(config)
    run, home = config["output_dir"], config["output_dir"] / "adapters"
    (run / "resolved_config.yaml").write_text("!!python/module:trap")
    (home / "tokenizer" / "own.py").write_text(trap)
    edit(home / "tokenizer" / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.T", "own.T"]})
    assert align_mol.generate(run, {"a": 1}, "hello", seed=1)
    assert align_mol.export(run, {"a": 1}, tmp_path / "merged", merge=True).exists()

    edit(home / "a-1_b-0" / "adapter_config.json", megatron_config={"any": 1}, megatron_core="trap")
    with pytest.raises(AlignMolError, match="more than a plain LoRA"):
        align_mol.load(run, {"a": 1})
    weights = home / "a-0_b-1" / "adapter_model.safetensors"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    with pytest.raises(AlignMolError, match="Pickles are not loaded"):
        align_mol.load(run, {"b": 1})
    edit(home / "summary.json", base_model=str(home / "a-1_b-0"))
    with pytest.raises(AlignMolError, match="is now an adapter"):
        align_mol.load(run, {"a": 1, "b": 1})
