import math

import pytest
import tiny
import torch
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file
from torch.autograd.graph import saved_tensors_hooks
from trl import DPOConfig, DPOTrainer

import align_mol
from align_mol.core import tradeoffs
from align_mol.core.divergences import kl
from align_mol.core.risk import pull
from align_mol.pipeline import open_job
from align_mol.policy import lora, scoring
from align_mol.training import loop
from benchmarks.harness import in_memory


def trained(config, name, **changes):
    folder = config["output_dir"].with_name(name)
    align_mol.distill(config | changes | {"output_dir": folder})
    return tensors_in(folder)


def tensors_in(folder):
    return {path.parent.name: load_file(path) for path in folder.glob("adapters/*/adapter_model.safetensors")}


def test_loss_and_gradient_equal_trls_dpo_on_two_candidates_and_hard_labels(config, tmp_path):
    config["prompts"] = [{"prompt": f"q{n}" * n, "candidates": ["a" * n, "bcb"]} for n in range(1, 7)]
    config["objectives"] = {"a": {"function": tiny.counting("a")}}
    align_mol.pseudo_label(config)
    with open_job(config) as job:
        examples, held_out = in_memory(job)
        examples.targets.rewards[:] = torch.tensor([100.0, 0.0])
        ours = loop.Trainer(job, examples, held_out, (1.0,))
        for parameter in ours.adapter.b:
            torch.nn.init.normal_(parameter, std=0.1)
        loss = ours.accumulate(list(range(len(examples))), (1.0,))
        lora.write(ours.adapter.factors(()), tmp_path / "adapter", config["model"])

    network = PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter", is_trainable=True)
    dataset = Dataset.from_list([{"prompt": "q", "chosen": "a", "rejected": "b"}])
    arguments = DPOConfig(
        tmp_path, beta=job.config.training.beta, bf16=False, use_cpu=True, activation_checkpointing=False, report_to=[]
    )
    theirs = DPOTrainer(network, tiny.model(), arguments, train_dataset=dataset, processing_class=tiny.tokenizer())
    rows = [
        {"prompt_ids": e.prompt_ids, "chosen_ids": e.replies[0].ids, "rejected_ids": e.replies[1].ids}
        for e in examples.exchanges
    ]
    expected = theirs.compute_loss(network, theirs.data_collator(rows))
    expected.backward()

    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert abs(loss.item() - math.log(2)) > 1e-3
    for names, a, b in zip(ours.adapter.layers, ours.adapter.a, ours.adapter.b, strict=True):
        for index, name in enumerate(names):
            layer = network.base_model.model.get_submodule(name)
            torch.testing.assert_close(a.grad[index].cpu(), layer.lora_A["default"].weight.grad, atol=1e-5, rtol=1e-3)
            torch.testing.assert_close(
                b.grad[0, index].cpu(), layer.lora_B["default"].weight.grad, atol=1e-5, rtol=1e-3
            )


def test_the_log_ratio_starts_at_zero(config):
    align_mol.pseudo_label(config)
    with open_job(config) as job:
        examples, held_out = in_memory(job)
        with lora.applied(job.policy.model, loop.Trainer(job, examples, held_out, None).adapter.factors((0.5, 0.5))):
            assert examples.all_scores(job.policy, beta=1.0).abs().max() < 1e-4


def test_the_token_budget_does_not_change_the_result(config):
    torch.testing.assert_close(trained(config, "whole"), trained(config, "split", batch_tokens=1), atol=2e-3, rtol=0)


@pytest.mark.parametrize("scalarization", ["linear", "tchebycheff"])
def test_an_interrupted_training_ends_like_an_unbroken_one(config, monkeypatch, scalarization):
    config["training"]["scalarization"] = scalarization
    step, calls = loop.Trainer.step, []

    def counted(*args):
        calls.append(None)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return step(*args)

    monkeypatch.setattr("align_mol.checkpoint.SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop.Trainer, "step", counted)
    stop_at = None
    unbroken, steps = trained(config, "unbroken"), len(calls)
    stop_at = steps + steps // 2
    with pytest.raises(KeyboardInterrupt):
        trained(config, "resumed")
    torch.testing.assert_close(trained(config, "resumed"), unbroken, atol=0, rtol=0)
    assert len(calls) == 2 * steps + 1


def test_activation_checkpointing_keeps_less_and_changes_nothing(config):
    found = []
    for flag in False, True:
        config["training"]["activation_checkpointing"] = flag
        align_mol.pseudo_label(config)
        kept = []
        with open_job(config) as job, saved_tensors_hooks(lambda t, kept=kept: kept.append(t.nbytes) or t, lambda t: t):
            trainer = loop.Trainer(job, *in_memory(job), None)
            trainer.accumulate([0, 1, 2], (0.3, 0.7))
        found.append((sum(kept), [parameter.grad for parameter in trainer.adapter.b]))
    assert found[1][0] < found[0][0] / 2
    assert all(gradient.any() for gradient in found[0][1])
    torch.testing.assert_close(found[1][1], found[0][1])


def test_report_to_gets_the_losses(config):
    config["training"]["report_to"] = "tensorboard"
    (training,) = align_mol.distill(config)["trainings"].values()
    (events,) = config["output_dir"].glob("logs/*/events.*")
    assert events.read_bytes().count(b"/loss") == training["steps"]
    config["training"]["report_to"] = "tensorbored"
    with pytest.raises(align_mol.AlignMolError, match="not installed"):
        align_mol.distill(config)


@pytest.mark.parametrize(("own", "keep", "read"), [(7, None, 4), (3, None, 2), (7, 0.5, 2), (3, 1, 4)])
def test_by_default_a_step_reads_all_of_the_users_candidates_or_half_of_the_sampled(
    config, monkeypatch, own, keep, read
):
    candidates = ["aaab", "aabb", "bbba", "c"]
    config["prompts"] = [{"prompt": f"q{n}", "candidates": candidates if n < own else []} for n in range(10)]
    config["training"] |= {"keep": keep, "max_kl": None}
    align_mol.pseudo_label(config)
    sizes, log_probs = set(), scoring.log_probs
    monkeypatch.setattr(scoring, "log_probs", lambda p, e: sizes.update(len(x.replies) for x in e) or log_probs(p, e))
    with open_job(config) as job:
        loop.Trainer(job, *in_memory(job), None).accumulate(list(range(6)), (0.3, 0.7))
    assert sizes == {read}


@pytest.mark.parametrize(
    ("own", "enough", "passes", "read"),
    [(7, 100, None, 18), (7, 15, None, 14), (7, 5, None, 9), (3, 100, None, 9), (7, 100, 1, 9)],
)
def test_by_default_a_small_pool_of_the_users_candidates_is_read_twice(config, monkeypatch, own, enough, passes, read):
    monkeypatch.setattr(loop, "_ENOUGH_PROMPTS", enough)
    config["prompts"] = [{"prompt": f"q{n}", "candidates": ["aab", "bbc"] if n < own else []} for n in range(10)]
    config["training"] |= {"passes": passes, "prompts_per_step": 1}
    found = align_mol.distill(config | {"tradeoffs": [{"a": 1}]})
    assert found["training_prompts"] == 9
    assert [training["steps"] for training in found["trainings"].values()] == [read]


@pytest.mark.parametrize("max_kl", [None, 0.2])
def test_the_centre_ends_halfway_to_the_corners_which_count_by_their_scales(config, tmp_path, monkeypatch, max_kl):
    config["training"]["max_kl"] = max_kl
    align_mol.pseudo_label(config)
    monkeypatch.setattr("align_mol.checkpoint.SECONDS_BETWEEN_SAVES", 0)
    with open_job(config) as job:
        trainer = loop.Trainer(job, *in_memory(job), None)
        a, b, c = trainer.train("Training", tmp_path / "last-step")["scales_for_max_kl"]
    assert (a == b == c == 1) if max_kl is None else (a != b and max(a, b, c) < 1)
    first, second, centre = load_file(tmp_path / "last-step")["module/0.b.0"]
    expected = [a * first, b * second, c * (centre + (a * first + b * second) / (a + b)) / 2]
    torch.testing.assert_close(trainer.adapter.b[0].cpu(), torch.stack(expected))


def test_a_pass_shows_every_prompt_once_at_every_anchor():
    steps = list(loop.plan(10, tradeoffs.anchors(3), passes=1, per_step=4, seed=0))
    for anchor in tradeoffs.anchors(3):
        assert sorted(index for batch, weights in steps if weights == anchor for index in batch) == list(range(10))
    assert len(steps) == 3 * 4


@pytest.mark.parametrize(
    ("weights", "keep", "veto", "kept"),
    [
        ((1.0, 0.0), 0.5, None, ["aaab", "c"]),
        ((0.0, 1.0), 0.5, None, ["bbba", "c"]),
        ((1.0, 0.0), 0.75, None, ["aaab", "aabb", "c"]),
        ((1.0, 0.0), 1.0, None, ["aaab", "aabb", "bbba", "c"]),
        ((1.0, 0.0), 0.5, 1.5, ["aabb", "c"]),
    ],
)
def test_a_step_keeps_the_candidates_that_its_weights_pull_hardest(config, weights, keep, veto, kept):
    config["prompts"] = [{"prompt": f"q{n}", "candidates": ["aaab", "aabb", "bbba", "c"]} for n in range(3)]
    config["objectives"]["b"]["veto"] = veto
    align_mol.pseudo_label(config)
    with open_job(config) as job:
        whole = in_memory(job)[0]
    whole.targets.pair_weights.uniform_(0.99, 1.01)
    part = whole.extremes(pull(whole.targets, torch.tensor(weights), kl), keep)
    assert [reply.text for reply in part.exchanges[0].replies] == kept
    index = [["aaab", "aabb", "bbba", "c"].index(text) for text in kept]
    assert part.base_log_probs.equal(whole.base_log_probs[:, index])
    assert part.targets.rewards.equal(whole.targets.rewards[:, :, index])
    assert part.targets.pair_weights.equal(whole.targets.pair_weights[:, :, index][..., index])
