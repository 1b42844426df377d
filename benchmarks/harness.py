"""Running one measurement at a time, with results kept on disk."""

import gc
import json
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from align_mol import Config
from align_mol.job import Job
from align_mol.policy.model import choose_dtype
from align_mol.stages.distill import read_examples
from align_mol.storage import fingerprint, read_json, write_json
from align_mol.training.examples import Examples

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = choose_dtype("auto", DEVICE)


@dataclass(frozen=True)
class Bench:
    work: Path
    data: Path
    model: str
    scale: float  # multiplies the numbers of prompts
    turns: int

    def measure(self, function: Callable[..., dict[str, Any]], *args: Any, turn: int = 0) -> dict[str, Any]:
        """function(*args), and its peak memory."""
        file = self.work / "measured" / f"{function.__name__}-{fingerprint(_described(args), turn)}.json"
        if not file.exists():
            write_json(file, (_on_the_gpu if DEVICE.type == "cuda" else _in_a_new_process)(function, args))
        return read_json(file)

    def race(self, entries: dict[str, tuple[Any, ...]]) -> dict[str, dict[str, Any]]:
        """Each entry's run with the median time. They take turns, so that a slow spell of the machine hits them all."""
        runs = [
            {name: self.measure(*entry, turn=turn) for name, entry in entries.items()} for turn in range(self.turns)
        ]
        return {
            name: sorted((run[name] for run in runs), key=lambda r: r["seconds"])[self.turns // 2] for name in entries
        }

    def fastest(self, entries: dict[Any, tuple[Any, ...]]) -> Any:
        """The key of the entry that takes least time a token, or in all, of those that fit on the GPU.

        The first of them is run once more, to warm up.
        """
        runs: dict[Any, dict[str, Any]] = {}
        for key, entry in entries.items():
            with suppress(torch.OutOfMemoryError):
                if not runs:
                    self.measure(*entry, turn=-1)
                runs[key] = self.measure(*entry)
        return min(runs, key=lambda key: runs[key]["seconds"] / runs[key].get("tokens", 1))

    def scaled(self, count: int) -> int:
        return round(count * self.scale)

    def prompts(self, kind: str, count: int, skip: int = 0) -> list[str]:
        with (self.data / "prompts" / f"{kind}.jsonl").open(encoding="utf-8") as file:
            return [json.loads(line)["prompt"] for line in islice(file, skip, skip + count)]


def _described(arguments: tuple[Any, ...]) -> str:
    """Of a config, only what differs from the defaults, so that a new setting does not void the measurements."""
    return repr([each.model_dump(exclude_defaults=True) if isinstance(each, Config) else each for each in arguments])


def _on_the_gpu(function: Callable[..., dict[str, Any]], args: tuple[Any, ...]) -> dict[str, Any]:
    """In this process, so that only the first of a kind pays for loading and compiling kernels."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return function(*args) | {"gigabytes": torch.cuda.max_memory_allocated() / 1e9}


def _in_a_new_process(function: Callable[..., dict[str, Any]], args: tuple[Any, ...]) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_memory, function, args).result()


def _with_memory(function: Callable[..., dict[str, Any]], args: tuple[Any, ...]) -> dict[str, Any]:
    result = function(*args)
    # getrusage would count the parent's memory too.
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return result | {"gigabytes": int(kilobytes) * 1024 / 1e9}


def in_memory(job: Job) -> tuple[Examples, Examples]:
    """All of a run's training examples, and the held-out ones."""
    stored, held_out = read_examples(job)
    return stored.select(range(len(stored))), held_out


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate() -> dict[str, Any]:
    """The best rate of a large matrix product, in floating-point operations a second."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    a, b, out = torch.randn(3, size, size, device=DEVICE, dtype=DTYPE)
    times = []
    for _ in range(20):
        start = now()
        torch.mm(a, b.T, out=out)
        times.append(now() - start)
    return {"rate": 2 * size**3 / min(times)}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
