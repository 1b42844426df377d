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
from align_mol.rewards.base import Replies, comparisons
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
        copy = shutil.copytree(config.output_dir, Path(scratch) / "run")
        changed = align_mol.load_config(
            config, [f"output_dir={copy}", f"evaluation.prompt_sets={{new: {json.dumps(prompts)}}}"]
        )
        start = now()
        align_mol.evaluate(changed)
        return {"seconds": now() - start}


def plain_evaluation(config: Config, prompts: list[str]) -> dict[str, Any]:
    """`generate` for the base and each adapter, with the same scoring, and KL from two padded forward passes."""
    start = now()
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=DTYPE).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(config.model, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt").to(
        DEVICE
    )
    drawing = {"do_sample": True, "top_k": 0, "temperature": config.sampling.temperature}
    length = config.sampling.max_new_tokens
    with open_job(config) as job, torch.no_grad():
        for name in None, *config.weights():
            tuned = PeftModel.from_pretrained(model, job.folder.adapters / name) if name else model
            tokens = tuned.generate(**inputs, max_new_tokens=length, **drawing)
            texts = tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            replies = Replies(job, [job.chat.exchange(chat, [text]) for chat, text in zip(chats, texts, strict=True)])
            for objective in config.names:
                job.reward_model(objective)(replies)
            if name:
                whole = {
                    "input_ids": tokens,
                    "attention_mask": tokens != tokenizer.pad_token_id,
                    "logits_to_keep": length,
                }
                ours = tuned(**whole).logits.log_softmax(2)
                base = (model := tuned.unload())(**whole).logits.log_softmax(2)
                (ours.exp() * (ours - base)).sum()
    return {"seconds": now() - start}


def run(bench: Bench) -> str:
    changes = [f"model={bench.model}", f"output_dir={bench.work / 'interfaces'}", "max_prompts=16", "evaluation={}"]
    file = ROOT / "data" / "config.yaml"
    config, sets = align_mol.load_config(file, changes), [part for change in changes for part in ("--set", change)]
    bench.measure(prepare, config)
    pool = bench.work / "large-pool.jsonl"
    texts = bench.prompts("short", 5000)
    pool.write_text("".join(json.dumps({"prompt": f"{texts[n % len(texts)]} ({n})"}) + "\n" for n in range(POOL)))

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

    short, long = bench.prompts("short", 16 * bench.scale, 2000), bench.prompts("long", 4 * bench.scale, 100)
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
    for kind, prompts in ("short", short), ("long", long):
        task = f"Evaluating 3 adapters, {len(prompts)} {kind} prompts"
        compare(task, (evaluate, config, prompts), "A loop of `generate`", (plain_evaluation, config, prompts))
    recipe = command, [*launch, file, *sets]
    compare("`align-mol run` with nothing to do", cli("run", file, *sets), "The same as a recipe", recipe)
    return markdown(["Task", "Seconds", "Alternative", "Seconds", "Ratio"], rows)
