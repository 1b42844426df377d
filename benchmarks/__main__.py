"""Run the benchmarks, and write their tables into the docs."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

DOCS = Path(__file__).parents[1] / "docs"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECTIONS = ["steering", "front", "adapters", "training", "sampling", "interfaces", "pools", "labels", "judged"]
TIME_ALONE = ["adapters", "training", "sampling"]  # for a random model; on a trained one `front` replaces the first


def main(
    data: Annotated[Path, typer.Argument(help="A folder with prompts/short.jsonl and prompts/long.jsonl.")],
    only: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(SECTIONS)}.")] = None,
    model: str = DEFAULT_MODEL,
    random_size: Annotated[str | None, typer.Option(help="tiny, 135m, 1b or 8b: a random model, no downloads.")] = None,
    scale: Annotated[float, typer.Option(min=0.25, help="Multiplies the numbers of prompts. Try 16 on a GPU.")] = 1,
    turns: Annotated[int, typer.Option(min=1, help="Short measurements are the median of this many.")] = 3,
    work: Annotated[Path, typer.Option(help="Measurements are kept here. Delete it to measure again.")] = Path(
        "runs/benchmarks"
    ),
) -> None:
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    from align_mol.policy.kernels import choose_kernels
    from benchmarks import few_labels, front, interfaces, judged, pools, random_model, steering, throughput
    from benchmarks.harness import Bench

    choose_kernels()  # for the peers too
    sections = (
        steering.run,
        front.run,
        throughput.adapters,
        throughput.training,
        throughput.sampling,
        interfaces.run,
        pools.run,
        few_labels.run,
        judged.run,
    )
    runners = dict(zip(SECTIONS, sections, strict=True))
    if random_size:
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or on a GPU transformers downloads some for the peers
        model = str(random_model.build(random_size, work.resolve() / f"random-{random_size}", data))
    bench = Bench(work.resolve() / f"{Path(model).name}-x{scale:g}", data.resolve(), model, scale, turns)
    variant = "" if (model, scale) == (DEFAULT_MODEL, 1) else f" {bench.work.name}"
    for name in only or (TIME_ALONE if random_size else [name for name in SECTIONS if name != "adapters"]):
        table = runners[name](bench)
        print(f"\n{table}\n", flush=True)
        for page in DOCS.glob("*.md"):
            before, start, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name}{variant} -->\n")
            _, end, after = rest.partition("<!-- end -->")
            if start and end:
                page.write_text(f"{before}{start}{table}\n{end}{after}", encoding="utf-8")
                for picture in bench.work.glob("*.png"):
                    shutil.copy(picture, DOCS / "images")


if __name__ == "__main__":
    typer.run(main)
