"""Five adapters, one training pass, and sampling, on public prompts that no setting was tuned on."""

import math
from typing import Any

from transformers import AutoConfig

import align_mol
from align_mol import Config
from align_mol.core.tradeoffs import grid
from align_mol.pipeline import open_job
from benchmarks import rewards, samplers, trainers
from benchmarks.harness import DEVICE, Bench, in_memory, markdown, matmul_rate
from benchmarks.trainers import Dpo

SKIP = {"short": 1000, "long": 0}  # other experiments use the first short prompts
LONG_WORDS = {"function": f"{rewards.__file__}:long_words"}


def prepare(config: Config) -> dict[str, Any]:
    """Pseudo-label the pool, and count the tokens of one pass with each prompt taken once."""
    align_mol.pseudo_label(config)
    with open_job(config) as job:
        exchanges = in_memory(job)[0].exchanges
    replies = sum(len(reply.ids) for exchange in exchanges for reply in exchange.replies)
    return {"reply_tokens": replies, "tokens": replies + sum(len(exchange.prompt_ids) for exchange in exchanges)}


def _weights(model: str) -> tuple[int, int, int]:
    """The number of blocks, the weights in one, and those in the output head, for a model shaped like Llama."""
    config = AutoConfig.from_pretrained(model)
    attention = 2 * config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
    block = config.hidden_size * (attention + 3 * config.intermediate_size)
    return config.num_hidden_layers, block, config.hidden_size * config.vocab_size


def _config(
    bench: Bench, kind: str, count: int, new_tokens: int, objectives: dict[str, Any], **training: Any
) -> Config:
    """For `count` training prompts. `max_kl` is off, because TRL has no such step and its cost is fixed."""
    return align_mol.load_config(
        {
            "model": bench.model,
            "output_dir": bench.work / f"{count}-{kind}-{new_tokens}-{'-'.join(objectives)}",
            "objectives": objectives,
            "prompts": bench.prompts(kind, count + 1, SKIP[kind]),
            "sampling": {"max_new_tokens": new_tokens},
            "training": {"held_out": 1 / (count + 1), "max_kl": None, **training},
        }
    )


def adapters(bench: Bench) -> str:
    """Five adapters, for time alone. TRL's five trainings are of one size, so one is timed."""
    rows, objectives = [], {"long": LONG_WORDS, "short": LONG_WORDS | {"minimize": True}}
    for kind, count, new_tokens in ("short", 8, 32), ("short", 8, 256), ("long", 4, 256):
        count = bench.scaled(count)
        config, out = _config(bench, kind, count, new_tokens, objectives), bench.work / "adapters" / "five"
        bench.measure(prepare, config)
        # Steps of 4 pairs are as many as ours: larger ones are faster for both sides, and learn less in a pass.
        sweep = [Dpo(1, 4, config.training.learning_rate, autocast=autocast) for autocast in (False, True)]
        peers = {settings: (trainers.trl, config, (1.0, 0.0), settings, out) for settings in sweep}
        found = bench.race({"ours": (trainers.ours, config, grid(2, 5), True, out), "TRL": peers[bench.fastest(peers)]})
        ours, one = (found[name]["seconds"] for name in ("ours", "TRL"))
        ratios = (f"{trainings * one / ours:.1f}×" for trainings in (5, 2))
        peaks = " / ".join(f"{each['gigabytes']:.0f}" for each in found.values())
        rows.append([f"{count} {kind}, {new_tokens} new tokens", f"{ours:.1f}", f"{one:.1f}", *ratios, peaks])
    header = ["Prompts", "Our five, seconds", "TRL's one, seconds", "Sooner than five", "Sooner than soups"]
    return markdown([*header, "Peak GB, ours / TRL"], rows)


def training(bench: Bench) -> str:
    rate, (depth, block, head) = bench.measure(matmul_rate)["rate"], _weights(bench.model)
    rows = []
    for kind, count in ("short", 16), ("long", 4):
        count = bench.scaled(count)
        config = _config(bench, kind, count, 32, {"long": LONG_WORDS}, keep=1)
        size, out = bench.measure(prepare, config), bench.work / "adapters" / f"pass-{kind}"
        adapted = math.ceil(config.training.top_layers * depth)
        operations = 2 * block * (depth + adapted) * size["tokens"] + 4 * head * size["reply_tokens"]

        def dpo(settings: Dpo) -> tuple[Any, ...]:
            return trainers.trl, config, (1.0,), settings, out  # noqa: B023 (it is used within the iteration)

        # 8 pairs a step are our 4 prompts of 4 candidates.
        same = Dpo(2, 8, config.training.learning_rate)
        sweep = [same, same._replace(autocast=False), same._replace(pairs_per_step=2)]
        best = bench.fastest({settings: dpo(settings) for settings in sweep})
        entries = {"align_mol": (trainers.ours, config, [(1.0,)], False, out), "TRL": dpo(best)}
        found = bench.race(entries | {"TRL, lean head": dpo(best._replace(lean_head=True))})
        same = best._replace(pairs_per_step=8)
        for name, settings in ("align_mol", None), ("TRL", same), ("TRL, lean head", same._replace(lean_head=True)):
            seconds = found[name]["seconds"]
            memory = (bench.measure(*dpo(settings)) if settings else found[name])["gigabytes"]
            ratio = f"{seconds / found['align_mol']['seconds']:.1f}×" if settings else ""
            peaks = f"{memory:.1f}" + (f" ({found[name]['gigabytes']:.1f} as timed)" if settings else "")
            share = f"{operations / seconds / rate:.0%}"
            rows.append([f"{count} {kind}", name, f"{seconds:.1f}", ratio, peaks, share])
    header = [
        "Prompts",
        "Trainer",
        "Seconds",
        "align_mol is faster by",
        "Peak GB",
        f"Share of {rate / 1e12:.2f} TFLOP/s",
    ]
    return markdown(header, rows)


def sampling(bench: Bench) -> str:
    rate, (depth, block, head) = bench.measure(matmul_rate)["rate"], _weights(bench.model)
    rows = []
    for kind, count, new_tokens in ("short", 64, 32), ("short", 8, 128), ("long", 16, 32):
        count = bench.scaled(count)
        task = bench.model, bench.prompts(kind, count, SKIP[kind]), new_tokens
        peers = {
            f"generate, {size} prompts a batch": (samplers.generate, *task, size)
            for size in (max(count // parts, 1) for parts in ((1, 4, 16) if DEVICE.type == "cuda" else (1, 4)))
        }
        peers["generate_batch"] = (samplers.generate_batch, *task, bench.scaled(256))
        best = bench.fastest(peers)
        found = bench.race({"align_mol": (samplers.shared_cache, *task), best: peers[best]})
        speeds = {name: result["tokens"] / result["seconds"] for name, result in found.items()}
        for name, speed in speeds.items():
            ratio = f"{speeds['align_mol'] / speed:.1f}×" if name == best else ""
            share = f"{2 * (depth * block + head) * speed / rate:.0%}"
            rows.append(
                [
                    f"{count} {kind}, {new_tokens} new tokens",
                    name,
                    f"{speed:.0f}",
                    ratio,
                    f"{found[name]['gigabytes']:.1f}",
                    share,
                ]
            )
    header = [
        "Prompts",
        "Sampler",
        "Useful tokens a second",
        "align_mol is faster by",
        "Peak GB",
        f"Share of {rate / 1e12:.2f} TFLOP/s",
    ]
    return markdown(header, rows)
