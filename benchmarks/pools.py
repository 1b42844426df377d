"""Large pools: `check` on a million prompts, and whole runs of a tiny model on pools that differ tenfold."""

import tempfile
from pathlib import Path
from typing import Any

import align_mol
from benchmarks import random_model, rewards
from benchmarks.harness import Bench, markdown, now
from benchmarks.interfaces import write_pool

CHECKED, SMALL = 1_000_000, 2000


def _config(model: str, pool: Path, out: str) -> dict[str, Any]:
    objectives = {name: {"function": f"{rewards.__file__}:{name}"} for name in ("personal", "long_words")}
    return {"model": model, "output_dir": out, "objectives": objectives, "prompts": pool}


def timed(stage: str, model: str, pool: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        start = now()
        getattr(align_mol, stage)(_config(model, pool, scratch) | {"sampling": {"max_new_tokens": 32}})
        return {"seconds": now() - start}


def run(bench: Bench) -> str:
    tiny = str(random_model.build("tiny", bench.work / "random-tiny", bench.data))
    sizes = bench.scaled(SMALL), 10 * bench.scaled(SMALL)
    checked = bench.measure(timed, "check", bench.model, write_pool(bench, CHECKED))
    small, large = (bench.measure(timed, "run", tiny, write_pool(bench, size)) for size in sizes)
    rows = [
        [task, f"{count:,}", f"{found['seconds']:.0f}", f"{found['gigabytes']:.2f}"]
        for task, count, found in (
            ("`check`", CHECKED, checked),
            ("`run`", sizes[0], small),
            ("`run`", sizes[1], large),
        )
    ]
    rows.append(["`run`, ratio", "10×", *(f"{large[key] / small[key]:.2f}×" for key in ("seconds", "gigabytes"))])
    return markdown(["Task", "Prompts", "Seconds", "Peak GB"], rows)
