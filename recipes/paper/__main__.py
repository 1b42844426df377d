"""The paper's four experiments, with no language model: python recipes/paper OUT

It needs the `paper` extra. docs/paper.md explains the plots that it writes into the folder OUT.
"""

from pathlib import Path

import lipschitz
import plane
import sparse
import torch
import typer
import zero_one
from matplotlib.figure import Figure


def main(out: Path, repeats: int = 20) -> None:
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)  # the problems are too small to share
    out.mkdir(parents=True, exist_ok=True)
    for experiment, width in (plane, 13), (lipschitz, 9), (zero_one, 5), (sparse, 5):
        figure = Figure(figsize=(width, 3.4), layout="constrained")
        for name, value in experiment.run(figure, repeats).items():
            print(f"{experiment.__name__}: {name}: {value:.3g}")
        figure.savefig(out / f"{experiment.__name__}.png", dpi=90)


typer.run(main)
