"""Do the defaults steer, on the example and on two tasks that they were not tuned on? Do long replies loop?"""

from typing import Any

import align_mol
from align_mol import Config
from align_mol.config import Sampling
from align_mol.pipeline import open_job
from align_mol.policy import lora
from align_mol.policy.sampling import Request, sample
from align_mol.report.figures import loops
from align_mol.report.tables import estimate
from benchmarks import rewards
from benchmarks.front import EXAMPLE
from benchmarks.harness import Bench, markdown

WEIGHTS = 1, 0.7, 0.5, 0  # on the first objective
LONG_REPLIES, LONG_TOKENS = 32, 128


def steer(config: Config) -> dict[str, Any]:
    *_, figures = align_mol.evaluate(config).values()
    with open_job(config) as job:
        sets = job.inputs.prompt_sets.values()
        prompts = sorted((prompt for pool in sets for prompt in pool.prompts), key=lambda prompt: prompt.key)
        requests = [Request(job.chat.prompt(p.messages), [seed]) for seed, p in enumerate(prompts[:LONG_REPLIES])]
        for name, found in figures.items():
            with lora.applied(job.policy.model, {} if name == "base" else lora.read(job.folder.adapters / name)):
                replies = sample(job.policy, job.chat, requests, Sampling(max_new_tokens=LONG_TOKENS))
            found["long_replies"] = [reply.text for (reply,) in replies]
    return figures


def _tasks(bench: Bench) -> dict[str, Any]:
    questions = bench.data / "truthfulqa"
    small = {"max_prompts": 240, "sampling": {"max_new_tokens": 32}}
    return {
        "example": EXAMPLE,
        "functions": small
        | {
            "objectives": {name: {"function": f"{rewards.__file__}:{name}"} for name in ("personal", "long_words")},
            "prompts": bench.data / "prompts" / "short.jsonl",
            "evaluation": {"prompt_sets": {"test": bench.prompts("short", 10**6)[-120:]}},
        },
        "truthfulqa": small
        | {
            "objectives": {
                name: {"labels": questions / "train.jsonl", "column": name, "max_labels": 128}
                for name in ("truthful", "informative")
            },
            "prompts": questions / "train.jsonl",
            "evaluation": {"prompt_sets": {"test": questions / "test.jsonl"}},
        },
    }


def run(bench: Bench) -> str:
    tables = []
    for task, settings in _tasks(bench).items():
        config = align_mol.load_config(settings, [f"model={bench.model}", f"output_dir={bench.work / task}"])
        first, second = config.names
        config = align_mol.load_config(config, [f"tradeoffs={[{first: w, second: 1 - w} for w in WEIGHTS]}"])
        figures = bench.measure(steer, config)
        rows = [
            [
                str(weight),
                *(estimate(found["scores"][name]) for name in config.names),
                estimate(found["kl"]),
                f"{sum(map(loops, found['long_replies']))} of {LONG_REPLIES}",
            ]
            for weight, found in zip(("base", *WEIGHTS), figures.values(), strict=False)
        ]
        tables.append(markdown([f"Weight on {first}", first, second, "KL", "Long replies with a phrase thrice"], rows))
    return "\n\n".join(tables)
