"""The stages in order. Each function first brings the earlier stages up to date, which costs little if they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from align_mol.config_file import ConfigLike, load_config
from align_mol.data.inputs import read_inputs
from align_mol.inspection import notes
from align_mol.report import tables
from align_mol.storage import write_json
from align_mol.terminal import say, show

if TYPE_CHECKING:
    from align_mol.job import Job


def train_rewards(config: ConfigLike) -> dict[str, Any]:
    """Fit the reward models. Returns each one's held-out quality, by objective."""
    with open_job(config) as job:
        return _rewards(job)


def pseudo_label(config: ConfigLike) -> dict[str, Any]:
    """Sample and score the pool's candidates. Returns their counts."""
    with open_job(config) as job:
        return _pseudo_labels(job, _rewards(job))


def distill(config: ConfigLike) -> dict[str, Any]:
    """Write an adapter for each trade-off. Returns their held-out risks."""
    with open_job(config) as job:
        return _adapters(job, _pseudo_labels(job, _rewards(job)))


def evaluate(config: ConfigLike) -> dict[str, Any]:
    """Score the adapters on the prompt sets. Returns the figures by prompt set and trade-off."""
    return dict(run(config)["evaluation"])


def run(config: ConfigLike) -> dict[str, Any]:
    """Run every stage. Returns what `results.json` holds."""
    with open_job(config) as job:
        from align_mol.stages import evaluate as stage

        rewards = _rewards(job)
        pseudo_labels = _pseudo_labels(job, rewards)
        adapters = _adapters(job, pseudo_labels)
        evaluation = stage.evaluate(job, rewards, adapters)
        for title, figures in evaluation.items():
            show(tables.evaluation_table(title, figures, adapters))
        results: dict[str, Any] = {
            "rewards": rewards,
            "pseudo_labels": pseudo_labels,
            "adapters": adapters,
            "evaluation": evaluation,
        }
        results["judges"] = "the reward models that made the pseudo-labels"
        job.once(lambda: write_json(job.folder.results, results))
        say(f"The adapters are in {job.folder.adapters}.")
        return results


@contextmanager
def open_job(config: ConfigLike) -> Iterator["Job"]:
    """Check the config and the inputs, and only then spend seconds on importing torch."""
    config = load_config(config)
    inputs = read_inputs(config)
    for note in notes(config, inputs):
        say(note)
    from align_mol.job import Job

    with Job(config, inputs).opened() as job:
        yield job


def _rewards(job: "Job") -> dict[str, Any]:
    from align_mol.stages import train_rewards as stage

    rewards = stage.train_rewards(job)
    if job.inputs.labels:
        show(tables.reward_table(rewards))
    for name, found in rewards.items():
        if found.get("share_cut"):
            say(f"{found['share_cut']:.0%} of the labeled replies of '{name}' were cut at sampling.max_new_tokens.")
    if job.config.training.data != "labels":
        stage.refuse_guessing(job, rewards)
    return rewards


def _pseudo_labels(job: "Job", rewards: dict[str, Any]) -> dict[str, Any]:
    from align_mol.stages import pseudo_label as stage

    found = stage.pseudo_label(job, rewards)
    say(
        f"{found['prompts']} prompts ({found['prompts_shortened']} shortened) have {found['candidates']} candidates: "
        f"{found['share_cut']:.0%} cut off, {found['share_vetoed']:.1%} vetoed."
    )
    return found


def _adapters(job: "Job", pseudo_labels: dict[str, Any]) -> dict[str, Any]:
    from align_mol.stages import distill as stage

    job.release_reward_models()
    adapters = stage.distill(job, pseudo_labels)
    show(tables.risk_table(adapters))
    return adapters
