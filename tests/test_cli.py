import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

import align_mol
from align_mol import cli

ROOT = Path(__file__).parents[1]


@pytest.fixture
def file(config, tmp_path):
    objectives = {x: {"labels": tiny.write_jsonl(tmp_path / f"{x}.jsonl", tiny.pairs(x)).name} for x in "ab"}
    settings = config | {
        "output_dir": "run",
        "objectives": objectives,
        "evaluation": {"prompt_sets": {"test": ["x", "y"]}},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "config.yaml"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["run", "data/config.yaml", "--set", "sed=1"],
        ["run", "data/config.yaml", "--set", "prompts=no.csv"],
        ["generate", "no-run", "hi"],
        ["export", "no-run", "--weights", "a=1", "--out", "nowhere"],
    ],
)
def test_help_and_errors_come_before_any_heavy_import(arguments):
    script = "import atexit, sys, align_mol.cli; atexit.register(lambda: print(*sys.modules)); align_mol.cli.main()"
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert "typer" in done.stdout.split()
    assert "torch" not in done.stdout.split()
    assert "Traceback" not in done.stderr


def test_init_writes_an_example_that_checks_and_overwrites_nothing(command, tmp_path, base):
    command("init", tmp_path / "demo")
    found = json.loads(command("check", tmp_path / "demo/config.yaml", "--json", "--set", f"model={base}"))
    assert {name: objective["rows"] for name, objective in found["objectives"].items()} == {
        "helpful": 148,
        "agreeable": 148,
    }
    assert (found["pool"]["rows"], found["pool"]["prompts"], found["notes"]) == (600, 240, [])
    assert "240 prompts from 600 rows" in command("check", tmp_path / "demo/config.yaml", "--set", f"model={base}")
    assert not (tmp_path / "demo/run").exists()
    assert "exists already" in command("init", tmp_path / "demo", status=1)


def test_run_generate_and_export(command, file, tmp_path):
    printed = " ".join(command("run", file).split())
    assert all(part in printed for part in ("length only", "Excess risk", "0.50 / 0.50", "not independent judges"))
    expected = align_mol.generate(tmp_path / "run", {"a": 0.7, "b": 0.3}, "hi", temperature=0)
    reply = command("generate", tmp_path / "run", "--weights", "a=0.7, b=0.3", "hi", "--temperature", 0)
    assert reply == cli.printable(expected) + "\n"
    command("export", tmp_path / "run", "--weights", "a=0.7,b=0.3", "--out", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    assert "Write them as" in command("export", tmp_path / "run", "--weights", "0.7", "--out", "x", status=1)


def test_a_reply_cannot_drive_the_terminal(command, monkeypatch):
    monkeypatch.setattr("align_mol.generate", lambda *args: "\x1b[2J[bold]hi\r\nthere")
    assert command("generate", "run", "--weights", "a=1", "hi") == "\\x1b[2J[bold]hi\\x0d\nthere\n"


def test_the_recipes_run_under_accelerate(file, tmp_path):
    outputs = {
        "train_rewards": "rewards",
        "pseudo_label": "pseudo_labels",
        "distill": "adapters",
        "evaluate": "results.json",
        "run": "previous",
    }
    for recipe, output in outputs.items():
        assert not (tmp_path / "run" / output).exists()
        launch = [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            "--num_processes=1",
            ROOT / f"recipes/{recipe}.py",
        ]
        subprocess.run([*launch, file, "--set", f"tradeoffs={4 if recipe == 'run' else 3}"], check=True)
        assert (tmp_path / "run" / output).exists()
