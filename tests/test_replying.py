import io
import json

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import align_mol
from align_mol import AlignMolError
from align_mol.terminal import printable


@pytest.fixture
def run(config):
    align_mol.distill(config)
    return config["output_dir"]


def test_switching_weights_in_place_equals_loading_them(run, config):
    model, _ = align_mol.load(run, {"a": 1})
    for weights in {"b": 1}, {"a": 0.37, "b": 0.63}:
        before = tiny.logits(model)
        align_mol.set_weights(model, weights)
        assert not tiny.logits(model).allclose(before, atol=0.01)
        torch.testing.assert_close(tiny.logits(model), tiny.logits(align_mol.load(run, weights)[0]))
    config["training"]["rank"] = 2
    align_mol.distill(config)
    with pytest.raises(AlignMolError, match="Load it again"):
        align_mol.set_weights(model, {"a": 1})


def test_the_chat_remembers_turns_and_changes_weights(run, command, monkeypatch):
    def reply(weights, *turns):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
        return align_mol.generate(run, weights, messages, temperature=0)

    first, second = reply({"a": 1}, "hi"), reply({"b": 1}, "hi")
    expected = [first, second, reply({"b": 1}, "hi", second, "more"), second]
    lines = [
        "hi",
        "/weights c=1",
        "/wieghts b=1",
        "/weights b=1",
        "/again",
        "",
        "more",
        "/reset",
        "hi",
        "/quit",
        "unread",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    printed = command("generate", run, "--weights", "a=1", "--temperature", 0)
    assert first != second
    assert "".join(printed.split()) == "".join(printable("".join(expected)).split())


def test_a_file_gets_a_reply_for_every_row_in_order(run, command, tmp_path):
    prompts = ["a longer prompt", "hi", "a longer prompt", [{"role": "system", "content": "s"}, *tiny.user("u")]]
    file = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    arguments = (
        "generate",
        run,
        "--weights",
        "a=1,b=2",
        "--prompts",
        file,
        "--temperature",
        0,
        "--out",
        tmp_path / "out.jsonl",
    )
    command(*arguments)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [row["prompt"] for row in rows] == prompts
    assert [row["response"] for row in rows] == [
        align_mol.generate(run, {"a": 1, "b": 2}, p, temperature=0) for p in prompts
    ]
    assert "exists already" in command(*arguments, status=1)


def test_a_merged_model_needs_no_peft_and_has_a_card(run, command, tmp_path):
    command("export", run, "--weights", "a=0.3,b=0.7", "--out", tmp_path / "whole", "--merge")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    torch.testing.assert_close(
        tiny.logits(merged), tiny.logits(align_mol.load(run, {"a": 3, "b": 7})[0]), atol=1e-4, rtol=0
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "whole").chat_template == tiny.TEMPLATE
    assert not (tmp_path / "whole" / "adapter_config.json").exists()
    assert "# a 0.3, b 0.7" in (tmp_path / "whole" / "README.md").read_text()


def test_a_card_has_the_scores_and_code_that_runs(evaluated):
    folder = evaluated["output_dir"] / "adapters" / "lower-1_few-0"
    card, names = (folder / "README.md").read_text(), {}
    assert f"| {align_mol.evaluate(evaluated)['all sets'][folder.name]['win_rates']['few']['mean']:.0%} (" in card
    exec(card.split("```")[1].removeprefix("python").replace("THIS_FOLDER", str(folder)), names)
    torch.testing.assert_close(
        tiny.logits(names["model"]), tiny.logits(align_mol.load(evaluated["output_dir"], {"lower": 1})[0])
    )
