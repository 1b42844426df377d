import json
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import align_mol
from align_mol import AlignMolError
from align_mol.pipeline import open_job
from align_mol.policy import lora
from align_mol.policy.conditioned import ConditionedLora

WITHOUT_US = """
import json, sys, torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
logits = []
for folder in sys.argv[2:]:
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(sys.argv[1]), folder)
    logits.append(model(torch.tensor([[1, 50, 60, 70, 80]])).logits.tolist())
assert "align_mol" not in sys.modules
print(json.dumps(logits))
"""


def as_trained(config, weights):
    with open_job(config) as job:
        factors = ConditionedLora.load(job.folder.adapters / "conditioned.safetensors").factors(weights)
        with lora.applied(job.policy.model, factors):
            return tiny.logits(job.policy.model)


def test_every_adapter_loads_without_us_and_gives_the_same_logits(config, tmp_path):
    found = align_mol.distill(config)["tradeoffs"]
    folders = {config["output_dir"] / "adapters" / name: tradeoff["weights"] for name, tradeoff in found.items()}
    folders[align_mol.export(config["output_dir"], {"a": 37, "b": 63}, tmp_path / "off-grid")] = (0.37, 0.63)
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_US, config["model"], *folders])
    for weights, logits in zip(folders.values(), torch.tensor(json.loads(printed)), strict=True):
        loaded, _ = align_mol.load(config["output_dir"], dict(zip("ab", weights, strict=True)))
        assert isinstance(loaded, PeftModel)
        torch.testing.assert_close(logits, tiny.logits(loaded))
        torch.testing.assert_close(logits, as_trained(config, weights), atol=1e-4, rtol=0)
        assert (logits - tiny.logits(tiny.model())).abs().max() > 0.1


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2", "gemma3_text"])
def test_other_architectures_export_exactly(config, tmp_path, architecture):
    config["model"] = tiny.save(tmp_path / "model", tiny.model(architecture), None)
    align_mol.distill(config)
    loaded, _ = align_mol.load(config["output_dir"], {"a": 0.3, "b": 0.7})
    torch.testing.assert_close(tiny.logits(loaded), as_trained(config, (0.3, 0.7)), atol=1e-4, rtol=0)


def test_neither_a_run_nor_a_loaded_model_gets_cudnns_attention(config):
    for call in lambda: align_mol.distill(config), lambda: align_mol.load(config["output_dir"], {"a": 1}):
        torch.backends.cuda.enable_cudnn_sdp(True)
        call()
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def users_adapter(config, folder, **options):
    settings = LoraConfig(r=2, lora_alpha=7, target_modules=["q_proj", "lm_head"], init_lora_weights=False, **options)
    network = tiny.model()
    network.name_or_path = config["model"]
    network = get_peft_model(network, settings)
    network.save_pretrained(folder, save_embedding_layers=False)
    return network


def test_exports_include_the_users_own_adapter(config, tmp_path):
    start = users_adapter(config, tmp_path / "sft", use_rslora=True)
    config["model"] = tmp_path / "sft"
    align_mol.distill(config)
    with open_job(config) as job:
        torch.testing.assert_close(tiny.logits(job.policy.model), tiny.logits(start), atol=1e-4, rtol=0)
    expected = {weight: as_trained(config, (weight, 1 - weight)) for weight in (1, 0.3)}
    shutil.rmtree(tmp_path / "sft")
    for weight, logits in expected.items():
        loaded, _ = align_mol.load(config["output_dir"], {"a": weight, "b": 1 - weight})
        torch.testing.assert_close(tiny.logits(loaded), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str)
def test_an_adapter_that_cannot_be_included_is_refused(config, tmp_path, options):
    users_adapter(config, tmp_path / "sft", **options)
    with pytest.raises(AlignMolError, match="merge_and_unload"):
        align_mol.distill(config | {"model": tmp_path / "sft"})


def test_a_run_works_moved_and_without_its_cache_and_holds_no_pickles(config, tmp_path):
    align_mol.run(config)
    kinds = {path.suffix for path in config["output_dir"].rglob("*") if path.is_file()}
    assert kinds <= {".json", ".yaml", ".parquet", ".safetensors", ".jinja", ".html", ".md", ""}
    reply = align_mol.generate(config["output_dir"], {"a": 0.6, "b": 0.4}, "hello", seed=1)
    moved = config["output_dir"].rename(tmp_path / "moved")
    shutil.rmtree(moved / "cache")
    assert align_mol.generate(moved, {"a": 0.6, "b": 0.4}, "hello", seed=1) == reply != ""


def test_adapters_go_only_on_the_weights_that_they_were_trained_on(config, tmp_path):
    run, base = config["output_dir"], tiny.save(tmp_path / "model", tiny.model())
    align_mol.run(config | {"model": base})
    shutil.rmtree(base)
    tiny.model().bfloat16().save_pretrained(base, max_shard_size="20KB")
    tiny.tokenizer().save_pretrained(base)
    assert align_mol.generate(run, {"a": 1}, "hello", seed=1)

    settings = LoraConfig(r=2, target_modules=["q_proj"], layers_to_transform=[1], init_lora_weights=False)
    tiny.save(base, get_peft_model(tiny.model(), settings).merge_and_unload())
    for call in (
        lambda: align_mol.load(run, {"a": 1}),
        lambda: align_mol.generate(run, {"a": 1}, "hello"),
        lambda: align_mol.export(run, {"a": 1}, tmp_path / "merged", merge=True),
        lambda: align_mol.evaluate(config | {"model": base}, ["hello"]),
    ):
        with pytest.raises(AlignMolError, match="no longer has the weights"):
            call()


def test_export_refuses_what_it_cannot_do_safely(config, tmp_path):
    with pytest.raises(AlignMolError, match="not a run folder"):
        align_mol.export(tmp_path, {"a": 1}, tmp_path / "out")
    config["training"]["method"] = "separate"
    align_mol.distill(config)
    with pytest.raises(AlignMolError, match=r"has: a-1_b-0, a-0.5_b-0.5, a-0_b-1"):
        align_mol.export(config["output_dir"], {"a": 0.3, "b": 0.7}, tmp_path / "out")
    with pytest.raises(AlignMolError, match="not empty"):
        align_mol.export(config["output_dir"], {"a": 1}, tmp_path)


def test_a_run_keeps_out_of_other_folders_and_other_runs(config, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(AlignMolError, match="holds other files"):
        align_mol.run(config | {"output_dir": tmp_path})
    with open_job(config), pytest.raises(AlignMolError, match="Another run"):
        align_mol.run(config)


def test_a_4_bit_run_trains_and_loads_as_it_was_trained(config, tmp_path):
    config["model"] = tiny.save(tmp_path / "wider", tiny.model(hidden_size=64, intermediate_size=64))
    whole = align_mol.pseudo_label(config)["fingerprint"]
    config["dtype"] = "4bit"
    assert align_mol.pseudo_label(config)["fingerprint"] != whole
    end = align_mol.distill(config)["tradeoffs"]["a-1_b-0"]
    assert end["excess_risk"] < end["base_excess_risk"] / 2
    loaded, _ = align_mol.load(config["output_dir"], {"a": 1})
    assert loaded.is_loaded_in_4bit
    logits = tiny.logits(loaded).float()
    assert (logits - as_trained(config, (1.0, 0.0))).std() < 0.05 * logits.std()
    assert lora.factors_of(str(config["output_dir"] / "adapters" / "a-1_b-0"), loaded.unload())
    merged = align_mol.export(config["output_dir"], {"a": 1}, tmp_path / "merged", merge=True)
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
