"""The `align-mol` command. Each subcommand imports what it needs, so that `--help` is quick."""

import json
import os
import sys
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import typer

import align_mol
from align_mol.core.tradeoffs import parse
from align_mol.errors import AlignMolError
from align_mol.terminal import printable, say, show

app = typer.Typer(
    help="Align one language model to several competing objectives: one LoRA adapter per trade-off.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(help="The YAML config.")]
Run = Annotated[Path, typer.Argument(help="The run folder: the config's output_dir.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_WEIGHTS = "Such as helpful=0.7,agreeable=0.3. They are scaled to sum to 1."


@app.command()
def init(folder: Annotated[Path, typer.Argument(help="Where to write.")]) -> None:
    """Write a config and the example data."""
    example = [entry for entry in files("align_mol_example").iterdir() if entry.is_file()]
    if taken := [entry.name for entry in example if (folder / entry.name).exists()]:
        raise AlignMolError(f"{folder / taken[0]} exists already. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for entry in example:
        (folder / entry.name).write_bytes(entry.read_bytes())
    say(f"Wrote the example. Next: align-mol run {folder / 'config.yaml'}")


@app.command()
def check(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Read and count every input, and estimate tokens and disk. Loads no weights."""
    from align_mol.report.tables import input_summary

    found = align_mol.check(align_mol.load_config(config, overrides or ()))
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        for part in input_summary(found):
            show(part)


@app.command()
def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run every stage, picking up where an earlier run stopped."""
    align_mol.run(align_mol.load_config(config, overrides or ()))


@app.command()
def evaluate(
    run: Run,
    prompts: Annotated[list[Path] | None, typer.Option(help="Another prompt set, named after the file.")] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]PATH", help="Anyone's LoRA of this base.")
    ] = None,
    overrides: Overrides = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Use functions and servers of a run that is not yours.")
    ] = False,
) -> None:
    """Evaluate a finished run again, with more prompts or adapters or other judges. Trains nothing."""
    named = [text.split("=", 1) if "=" in text else [f"other-{n}", text] for n, text in enumerate(adapter or (), 1)]
    align_mol.evaluate(run, prompts or [], {pair[0]: pair[1] for pair in named}, overrides or (), trust)


@app.command()
def report(
    run: Run,
    out: Annotated[Path, typer.Option(help="A new HTML file.")],
    text: Annotated[bool, typer.Option(help="Include prompts and replies. Leave them out for sharing.")] = True,
) -> None:
    """Write another copy of the run's report."""
    say(f"Wrote {align_mol.report_page(run, out, text)}")


@app.command()
def pick(
    run: Run,
    maximize: Annotated[str | None, typer.Option(metavar="OBJECTIVE", help="Take its highest win rate.")] = None,
    rule: Annotated[str | None, typer.Option(metavar="worst-case|knee", help="Instead of --maximize.")] = None,
    at_least: Annotated[list[str] | None, typer.Option(metavar="NAME=0.6", help="A floor on a win rate.")] = None,
    at_most: Annotated[list[str] | None, typer.Option(metavar="NAME=0.05", help="A cap on a veto rate.")] = None,
    confidence: Annotated[float, typer.Option(help="With which the floors and caps hold.")] = 0.95,
    prompt_set: Annotated[str | None, typer.Option(help="Default: all of them together.")] = None,
    as_json: Json = False,
) -> None:
    """Choose a trade-off. Exits with 1 if none surely meets the floors and caps."""
    floors, caps = (parse(",".join(parts)) if parts else {} for parts in (at_least, at_most))
    found = align_mol.pick(run, maximize, floors, caps, rule, confidence, prompt_set)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    show(",".join(f"{name}={weight:g}" for name, weight in found["weights"].items()))
    say(f"Win rates on {found['prompt_set']}: {', '.join(f'{k} {v:.3f}' for k, v in found['win_rates'].items())}.")
    for line in found["evidence"]:
        say(f"With {confidence:.1%} confidence: {line}.")
    say(f"{found['judges']}\nThe adapter is {found['adapter']}")


@app.command()
def suggest(
    run: Run,
    objective: Annotated[str, typer.Option(help="Whose reward model to improve.")],
    out: Annotated[Path | None, typer.Option(help="A new CSV file. Default: OBJECTIVE-to-label.csv.")] = None,
    count: Annotated[int, typer.Option(min=1, help="Pairs to write.")] = 50,
) -> None:
    """Write the pairs of replies on which a reward model is least sure, for you to label."""
    file = align_mol.suggest(run, objective, out or f"{objective}-to-label.csv", count)
    say(f"Wrote {file}. In `winner`, put 0 or 1 for the better reply, or 0.5 for a tie. Then list it in `labels`.")


@app.command()
def generate(
    run: Run,
    prompt: Annotated[str | None, typer.Argument(help="The user's message. With none, a chat starts.")] = None,
    weights: Annotated[str | None, typer.Option(help=f"{_WEIGHTS} Default: the run's middle trade-off.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="Reply to every prompt in this file.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new .jsonl or .csv file for those. Default: print them.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: the run's.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the run's. 0 is greedy.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the replies repeatable.")] = None,
) -> None:
    """Reply to a prompt, to a file of prompts, or in a chat."""
    from align_mol import replying

    if (prompts and prompt is not None) or (out and not prompts):
        raise AlignMolError("Give either a prompt or --prompts, which alone takes --out.")
    point = parse(weights) if weights else replying.middle(run)
    if prompts:
        replying.write(replying.generate_all(run, point, prompts, max_new_tokens, temperature, seed), out)
    elif prompt is not None:
        print(printable(align_mol.generate(run, point, prompt, max_new_tokens, temperature, seed)))
    else:
        speaker = replying.Speaker(run, point, max_new_tokens, temperature, seed)
        from align_mol.chat import converse

        converse(speaker)


@app.command()
def export(
    run: Run,
    weights: Annotated[str, typer.Option(help=_WEIGHTS)],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model with its tokenizer.")] = False,
    dtype: Annotated[str | None, typer.Option(help="Of a merged model. Default: float32.")] = None,
) -> None:
    """Write the adapter for some weights as a plain PEFT folder."""
    say(f"Wrote {align_mol.export(run, parse(weights), out, merge, dtype)}")


def main(command: typer.Typer = app) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command()
    except (AlignMolError, OSError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)


def recipe(stage: Callable[[Any], Any]) -> None:
    """The command line of a recipe script: CONFIG [--set key=value]."""
    script = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

    @script.command(help=sys.modules["__main__"].__doc__)
    def command(config: ConfigFile, overrides: Overrides = None) -> None:
        stage(align_mol.load_config(config, overrides or ()))

    main(script)
