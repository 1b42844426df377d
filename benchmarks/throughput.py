"""One training pass, and sampling, on public prompts that no setting was tuned on."""

import math
from typing import Any

from transformers import AutoConfig

import align_mol
from align_mol import Config
from align_mol.pipeline import open_job
from benchmarks import rewards, samplers, trainers
from benchmarks.harness import Bench, in_memory, markdown, matmul_rate
from benchmarks.trainers import Dpo

SKIP = 1000  # other experiments use the first short prompts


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


def training(bench: Bench) -> str:
    rate, (depth, block, head) = bench.measure(matmul_rate)["rate"], _weights(bench.model)
    rows = []
    for kind, count, skip in ("short", 16, SKIP), ("long", 4, 0):
        count = bench.scaled(count)
        config = align_mol.load_config(
            {
                "model": bench.model,
                "output_dir": bench.work / f"pass-{kind}",
                "objectives": {"long_words": {"function": f"{rewards.__file__}:long_words"}},
                "prompts": bench.prompts(kind, count + 1, skip),
                "sampling": {"max_new_tokens": 32},
                "training": {"held_out": 1 / (count + 1), "keep": 1, "max_kl": None},
            }
        )
        size, out = bench.measure(prepare, config), bench.work / "adapters" / f"pass-{kind}"
        adapted = math.ceil(config.training.top_layers * depth)
        operations = 2 * block * (depth + adapted) * size["tokens"] + 4 * head * size["reply_tokens"]

        def dpo(settings: Dpo) -> tuple[Any, ...]:
            return trainers.trl, config, (1.0,), settings, out  # noqa: B023 (it is used within the iteration)

        # 8 pairs a step are our 4 prompts of 4 candidates.
        same = Dpo(2, 8, config.training.learning_rate)
        sweep = [same, same._replace(autocast=False), same._replace(pairs_per_step=2)]
        best = min(sweep, key=lambda settings: bench.measure(*dpo(settings))["seconds"])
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
    for kind, count, skip, new_tokens in ("short", 64, SKIP, 32), ("short", 8, SKIP, 128), ("long", 16, 0, 32):
        count = bench.scaled(count)
        task = bench.model, bench.prompts(kind, count, skip), new_tokens
        peers = {
            f"generate, {size} prompts a batch": (samplers.generate, *task, size)
            for size in (count, max(count // 4, 1))
        }
        peers["generate_batch"] = (samplers.generate_batch, *task, bench.scaled(256))
        best = min(peers, key=lambda name: (lambda r: r["seconds"] / r["tokens"])(bench.measure(*peers[name])))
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
