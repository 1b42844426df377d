"""Real processes over gloo, against one process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from safetensors.torch import load_file

import align_mol
from align_mol import AlignMolError
from align_mol.storage import Shards
from align_mol.training import loop

LAUNCHERS = Path(__file__).parents[1] / "recipes" / "launchers"


@pytest.fixture
def config(config, tmp_path):
    """Neither the prompts, the steps nor the labels' pieces divide by two."""
    config["objectives"] = {x: {"labels": str(tiny.write_jsonl(tmp_path / f"{x}.jsonl", tiny.pairs(x)))} for x in "ab"}
    config["prompts"] = str(tiny.write_jsonl(tmp_path / "pool.jsonl", tiny.pool(25, candidates=0)))
    config["training"] |= {"prompts_per_step": 3, "max_kl": 2, "top_layers": 0.5}
    return config | {"evaluation": {"prompt_sets": {"test": ["x", "y", "z"]}}, "batch_tokens": 30}


def launch(config, stop_at=-1, **environment):
    """Two processes. For each step, how many of the blocks' weights the first holds, and whether it packs."""
    file = config["output_dir"].with_name("config.yaml")
    file.write_text(yaml.safe_dump(config | {"output_dir": str(config["output_dir"])}))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", Path(__file__).with_name("launched.py"), file, str(stop_at)],
        env=os.environ | {"ACCELERATE_USE_CPU": "1"} | environment,
        check=True,
        timeout=300,
    )
    return file.with_name("steps-0").read_text().splitlines()


def outcome(folder):
    results = json.loads((folder / "results.json").read_text())
    return {
        "adapters": {p.parent.name: load_file(p) for p in folder.glob("adapters/*/adapter_model.safetensors")},
        "scores": {name: found["scores"]["a"]["mean"] for name, found in results["evaluation"]["test"].items()},
    }


def assert_like_one_process(config):
    alone = config["output_dir"].with_name("alone")
    align_mol.run(config | {"output_dir": alone})
    torch.testing.assert_close(outcome(config["output_dir"]), outcome(alone), atol=2e-3, rtol=1e-2)


def test_two_processes_label_each_row_once_and_one_can_finish_their_training(config, monkeypatch):
    assert len(launch(config, stop_at=5)) == 5
    for cache in config["output_dir"].glob("cache/*"):
        if cache.name.startswith(("candidates", "log-probs", "scores")):
            keys = [row["key"] for row in Shards(cache).rows()]
            assert len(keys) == len(set(keys)) == 25 * 4
            assert len(list(cache.iterdir())) == 2
    step, steps = loop.Trainer.step, []
    monkeypatch.setattr(loop.Trainer, "step", lambda trainer, *a: steps.append(trainer.steps) or step(trainer, *a))
    align_mol.run(config)
    assert len(steps) == steps[0] - 5
    assert_like_one_process(config)


def test_two_processes_finish_the_training_of_one(config, monkeypatch):
    step, steps = loop.Trainer.step, []

    def until_five(trainer, *args):
        if len(steps) == 5:
            raise KeyboardInterrupt
        steps.append(trainer.steps)
        return step(trainer, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("align_mol.checkpoint.SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(loop.Trainer, "step", until_five)
        align_mol.run(config)
    assert len(launch(config)) == steps[0] - 5
    assert_like_one_process(config)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_fsdp_halves_the_blocks_and_gives_the_same_results(config, tmp_path, architecture):
    network = tiny.model(architecture)
    config["model"] = tiny.save(tmp_path / "model", network)
    align_mol.distill(config | {"output_dir": tmp_path / "theirs"})
    config["evaluation"]["adapters"] = {"theirs": str(tmp_path / "theirs" / "adapters" / "a-1_b-0")}
    config["training"]["activation_checkpointing"] = architecture == "llama"
    judge = {"labels": config["objectives"]["b"]["labels"], "finetune": {"learning_rate": 0.01, "epochs": 4}}
    config["objectives"]["b"]["judge"] = judge if architecture == "llama" else None
    steps = launch(config, ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    half = sum(weight.numel() for weight in network.model.layers.parameters()) // 2
    assert set(steps) == {f"{half} {architecture == 'llama'}"}
    theirs = json.loads((config["output_dir"] / "results.json").read_text())["evaluation"]["test"]
    for scores in config["output_dir"].glob("cache/judged-*"):
        shutil.rmtree(scores)
    for name, found in align_mol.evaluate(config["output_dir"])["test"].items():  # the judge, in a new process
        assert found["scores"]["b"]["mean"] == pytest.approx(theirs[name]["scores"]["b"]["mean"], abs=1e-3)
    assert_like_one_process(config)


def test_other_engines_are_refused(config, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(AlignMolError, match="DeepSpeed"):
        align_mol.run(config)


@pytest.mark.parametrize(
    ("name", "processes", "machines", "fsdp"),
    [("one_gpu", 1, 1, False), ("ddp", 8, 1, False), ("fsdp2", 8, 1, True), ("several_machines", 16, 2, False)],
)
def test_accelerate_reads_the_launcher_configs(name, processes, machines, fsdp):
    file = str(LAUNCHERS / f"{name}.yaml")
    found = load_config_from_file(file)
    assert (found.num_processes, found.num_machines) == (processes, machines)
    if processes > 1:
        arguments, *_ = _validate_launch_command(launch_command_parser().parse_args(["--config_file", file, "run.py"]))
        assert ("ACCELERATE_USE_FSDP" in prepare_multi_gpu_env(arguments)) == fsdp
