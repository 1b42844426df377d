"""Everything else that users wait for, beside the obvious way to do it without align_mol."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import align_mol
from align_mol import Config
from align_mol.pipeline import open_job
from align_mol.rewards.base import comparisons
from align_mol.stages.train_rewards import train_rewards
from benchmarks.harness import DEVICE, DTYPE, Bench, markdown, now

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-c", "from align_mol.cli import main; main()"]
POOL = 100_000
OFF_GRID = {"helpful": 0.37, "agreeable": 0.63}


def command(arguments: list[Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        start = now()
        subprocess.run([str(part).replace("SCRATCH", scratch) for part in arguments], check=True, capture_output=True)
        return {"seconds": now() - start}


def write_pool(bench: Bench, size: int) -> Path:
    """The short prompts over and over, numbered so that all are distinct."""
    pool, texts = bench.work / f"pool-{size}.jsonl", bench.prompts("short", 5000)
    with pool.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"prompt": f"{texts[n % len(texts)]} ({n})"}) + "\n" for n in range(size))
    return pool


def prepare(config: Config) -> dict[str, Any]:
    return align_mol.run(config)


def fit_probes(config: Config) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_job(align_mol.load_config(config, [f"output_dir={scratch}"])) as job,
    ):
        _, start = job.policy, now()
        train_rewards(job)
        return {"seconds": now() - start}


def plain_features(config: Config) -> dict[str, Any]:
    """Only the forward passes that a probe needs, over padded batches."""
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=DTYPE).to(DEVICE).get_decoder()
    with open_job(config) as job, torch.no_grad():
        start = now()
        for labels in job.inputs.labels.values():
            exchanges = comparisons(job, labels.pairs)[0].exchanges
            rows = sorted((e.prompt_ids + reply.ids for e in exchanges for reply in e.replies), key=len)
            for first in range(0, len(rows), 16):
                inputs = job.chat.tokenizer.pad({"input_ids": rows[first : first + 16]}, return_tensors="pt")
                model(**inputs.to(DEVICE), output_hidden_states=True, use_cache=False)
        return {"seconds": now() - start}


def evaluate(config: Config, prompts: list[str]) -> dict[str, Any]:
    """On prompts that the run has not seen. The seconds include loading the model, as `plain_evaluation`'s do."""
    with tempfile.TemporaryDirectory() as scratch:
        copy, start = shutil.copytree(config.output_dir, Path(scratch) / "run"), now()
        align_mol.evaluate(copy, prompts)
        return {"seconds": now() - start}


@torch.no_grad()
def plain_evaluation(config: Config, prompts: list[str], per_batch: int) -> dict[str, Any]:
    """`generate` for the base and each adapter, then a padded pass for the probes' features. It finds no KL."""
    start = now()
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=DTYPE).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(config.model, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in sorted(prompts, key=len)]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    parts = range(0, len(chats), per_batch)
    batches = [tokenizer.apply_chat_template(chats[at : at + per_batch], **options).to(DEVICE) for at in parts]
    drawing = {"do_sample": True, "top_k": 0, "temperature": config.sampling.temperature}
    for name in None, *config.weights():
        tuned = PeftModel.from_pretrained(model, config.output_dir / "adapters" / name) if name else model
        sampled = [
            tuned.generate(**inputs, max_new_tokens=config.sampling.max_new_tokens, **drawing) for inputs in batches
        ]
        model = tuned.unload() if name else model
        for tokens in sampled:
            model.get_decoder()(tokens, tokens != tokenizer.pad_token_id, output_hidden_states=True, use_cache=False)
    return {"seconds": now() - start}


def run(bench: Bench) -> str:
    changes = [f"model={bench.model}", f"output_dir={bench.work / 'interfaces'}", "max_prompts=16", "tradeoffs=5"]
    changes.append("evaluation={}")
    file = ROOT / "data" / "config.yaml"
    config, sets = align_mol.load_config(file, changes), [part for change in changes for part in ("--set", change)]
    bench.measure(prepare, config)
    pool = write_pool(bench, POOL)

    folder, weights = config.output_dir, ",".join(f"{name}={weight}" for name, weight in OFF_GRID.items())
    first, *_, last = (str(folder / "adapters" / name) for name in config.weights())
    plain_load = (
        "from peft import PeftModel; from transformers import AutoModelForCausalLM, AutoTokenizer;"
        f"tokenizer = AutoTokenizer.from_pretrained({config.model!r});"
        f"model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({config.model!r}), {first!r});"
    )
    blend = (
        f"model.load_adapter({last!r}, 'b'); model.add_weighted_adapter(['default', 'b'], [0.37, 0.63], 'c', 'cat');"
        "model.save_pretrained('SCRATCH', selected_adapters=['c'])"
    )
    read_pool = (
        "from datasets import load_dataset; from transformers import PreTrainedTokenizerFast;"
        f"pool = load_dataset('json', data_files={str(pool)!r}, cache_dir='SCRATCH', split='train').unique('prompt');"
        f"tokenizer = PreTrainedTokenizerFast.from_pretrained({config.model!r});"
        "tokenizer.apply_chat_template([[{'role': 'user', 'content': prompt}] for prompt in pool[:500]])"
    )

    def script(code: str) -> tuple[Any, ...]:
        return command, [sys.executable, "-c", code]

    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", ROOT / "recipes" / "run.py"]
    rows = []

    def compare(task: str, ours: tuple[Any, ...], peer: str, theirs: tuple[Any, ...]) -> None:
        first, second = (found["seconds"] for found in bench.race({"ours": ours, "theirs": theirs}).values())
        rows.append([task, f"{first:.1f}", peer, f"{second:.1f}", f"{second / first:.1f}×"])

    def cli(*arguments: Any) -> tuple[Any, ...]:
        return command, [*COMMAND, *arguments]

    trl_help = script("import sys; sys.argv[1:] = ['--help']; from trl.cli import main; main()")
    compare("`align-mol --help`", cli("--help"), "`trl --help`", trl_help)
    check = cli("check", file, *sets, "--set", f"prompts={pool}")
    compare(
        f"`align-mol check`, {POOL:,} prompts", check, "`load_dataset`, `unique`, tokenizing 500", script(read_pool)
    )
    export = cli("export", folder, "--weights", weights, "--out", "SCRATCH/out")
    compare("`align-mol export`, off the grid", export, "`add_weighted_adapter`", script(plain_load + blend))
    load = script(f"import align_mol; align_mol.load({str(folder)!r}, {OFF_GRID})")
    compare("`align_mol.load`, off the grid", load, "`PeftModel.from_pretrained`", script(plain_load))
    compare("Fitting two probes", (fit_probes, config), "Their forward passes, padded", (plain_features, config))
    for kind, count, skip in ("short", 16, 2000), ("short", 64, 2000), ("long", 8, 100):
        prompts = bench.prompts(kind, bench.scaled(count), skip)
        loops = [(plain_evaluation, config, prompts, size) for size in (len(prompts), len(prompts) // 2)]
        loop = loops[bench.fastest(dict(enumerate(loops)))]
        task = f"Evaluating 5 adapters, {len(prompts)} {kind} prompts"
        compare(task, (evaluate, config, prompts), "A loop of `generate` and scoring", loop)
    recipe = command, [*launch, file, *sets]
    compare("`align-mol run` with nothing to do", cli("run", file, *sets), "The same as a recipe", recipe)
    return markdown(["Task", "Seconds", "Alternative", "Seconds", "Ratio"], rows)
