from pathlib import Path

import pytest

from align_mol import AlignMolError, config, load_config
from align_mol.data.inputs import read_inputs

ROOT = Path(__file__).parents[1]
MINIMAL = "model: m\nprompts: pool.jsonl\nobjectives:\n  a: {labels: a.jsonl}\n  b: {function: 'r.py:f'}\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "config.yaml").write_text(MINIMAL)
    return tmp_path / "config.yaml"


@pytest.mark.parametrize(
    "path", [ROOT / "data/config.yaml", *ROOT.glob("recipes/configs/*.yaml")], ids=lambda p: p.name
)
def test_every_shipped_config_parses(path):
    assert len(load_config(path).weights()) >= 3


def test_paths_are_relative_to_the_file_and_overrides_apply(file):
    found = load_config(file, ["training.learning_rate=1e-4", "objectives.a.max_labels=7", "tradeoffs=[{a: 3, b: 1}]"])
    assert (found.prompts, found.output_dir) == (file.parent / "pool.jsonl", file.parent / "runs/default")
    assert found.objectives["b"].function == f"{file.parent / 'r.py'}:f"
    assert (found.training.learning_rate, found.objectives["a"].max_labels) == (1e-4, 7)
    assert found.weights() == {"a-0.75_b-0.25": (0.75, 0.25)}
    assert load_config(found, ["objectives.a.hint=hi"]).objectives["a"].max_labels == 7


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tradeofs=3", "tradeofs: unknown key. Did you mean 'tradeoffs'"),
        ("sampling.candidate=3", "sampling.candidate: unknown key. Did you mean 'candidates'"),
        ("objectives.a.lables=x", "objectives.a.lables: unknown key. Did you mean 'labels'"),
        ("objectives.a.finetune.epoch=1", "finetune.epoch: unknown key. Did you mean 'epochs'"),
        ("prompts={dataset: d, splt: x}", "prompts.splt: unknown key. Did you mean 'split'"),
        ("sampling.candidates=1", "sampling.candidates: Input should be greater"),
        ("training.divergence=kll", "training.divergence: Input should be 'kl' or 'squared'"),
        ("objectives.b.reward_model=m", "objectives.b: choose one of"),
        ("objectives.c={hint: x}", "objectives.c: give `labels`"),
        ("objectives.x/y={labels: x}", "a name has"),
        ("objectives.A={labels: x}", "differ only in case"),
        ("tradeoffs=[{c: 1}]", "tradeoffs: There is no objective 'c'"),
        ("tradeoffs=1000000000", "1 to 500"),
        ("prompts=null", "'a' has no pool"),
        ("seed", "key=value"),
    ],
)
def test_an_error_names_the_key(file, override, message):
    with pytest.raises(AlignMolError, match=message):
        load_config(file, [override])


def test_a_repeated_key_is_refused(file):
    file.write_text(MINIMAL + "  a: {labels: other.jsonl}\n")
    with pytest.raises(AlignMolError, match="'a' is repeated"):
        load_config(file)


def test_the_docs_name_every_setting():
    page = (ROOT / "docs/configuration.md").read_text()

    sections = [kind for kind in vars(config).values() if isinstance(kind, type) and issubclass(kind, config.Section)]
    assert [key for section in sections for key in section.model_fields if f"`{key}`" not in page] == []


def transcript(question, reply):
    return f"\n\nHuman: {question}\n\nAssistant: {reply}"


HUB_ROWS = {
    "Anthropic/hh-rlhf": lambda q: [{"chosen": transcript(q, "good"), "rejected": transcript(q, "bad")}],
    "PKU-Alignment/PKU-SafeRLHF": lambda q: [
        {"prompt": q, "response_0": "bad", "response_1": "good", "better_response_id": 1, "safer_response_id": 1}
    ],
    "nvidia/HelpSteer2": lambda q: [
        {"prompt": q, "response": "good", "helpfulness": 4, "correctness": 3, "verbosity": 0},
        {"prompt": q, "response": "bad", "helpfulness": 0, "correctness": 1, "verbosity": 2},
    ],
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/configs/*.yaml")), ids=lambda p: p.name)
def test_the_recipes_read_rows_of_their_data_sets_shapes(path, monkeypatch):
    def load_dataset(dataset, split, data_dir, **_):
        return [row for number in range(10) for row in HUB_ROWS[dataset](f"{split} {data_dir} {number}")]

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    inputs = read_inputs(load_config(path))
    for labels in inputs.labels.values():
        assert {pair.first if pair.target else pair.second for pair in labels.pairs} == {"good"}
    assert {len(prompt.messages) for prompt in inputs.pool} == {1}
