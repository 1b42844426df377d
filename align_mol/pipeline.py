"""The stages in order. Each function first brings the earlier stages up to date, which costs little if they are."""

__lazy_modules__ = ["align_mol.job", "align_mol.policy.server", "align_mol.report", "align_mol.stages"]

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from align_mol.config import Config
from align_mol.config_file import ConfigLike, load_config
from align_mol.data.inputs import Inputs, read_inputs
from align_mol.inspection import notes
from align_mol.job import Job
from align_mol.policy.server import headers
from align_mol.reopening import finished_results, reopen
from align_mol.report import figures, tables
from align_mol.reporting import publish, write_cards
from align_mol.stages import distill as distill_stage
from align_mol.stages import evaluate as evaluate_stage
from align_mol.stages import pseudo_label as label_stage
from align_mol.stages import train_rewards as reward_stage
from align_mol.terminal import say, show
from align_mol.trust import remember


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


def evaluate(
    config: ConfigLike,
    prompts: Any = None,
    adapters: Mapping[str, str | Path] | None = None,
    overrides: Sequence[str] = (),
    trust: bool = False,
) -> dict[str, Any]:
    """Score the adapters on the prompt sets. Returns the figures by prompt set and trade-off.

    Given a run folder, or more `prompts` or `adapters`, this evaluates the stored adapters and trains nothing.
    """
    is_folder = isinstance(config, str | Path) and Path(config).expanduser().is_dir()
    if not is_folder and prompts is None and not adapters:
        return dict(run(load_config(config, overrides))["evaluation"])
    with _opened(*reopen(config, is_folder, prompts, adapters or {}, overrides, trust), save_config=False) as job:
        results = finished_results(job.folder, job.config, job.source)
        results = _evaluation(job, results, _judges(job))
        job.once(lambda: job.folder.save_config(job.config))  # only now, or a bad judge would spoil later evaluations
        return dict(results["evaluation"])


def run(config: ConfigLike) -> dict[str, Any]:
    """Run every stage. Returns what `results.json` holds."""
    with open_job(config) as job:
        rewards, judges = _rewards(job), _judges(job)
        pseudo_labels = _pseudo_labels(job, rewards)
        results = {"rewards": rewards, "pseudo_labels": pseudo_labels, "adapters": _adapters(job, pseudo_labels)}
        return _evaluation(job, results, judges)


def open_job(config: ConfigLike) -> AbstractContextManager[Job]:
    config = load_config(config)
    if config.sampling.server:
        headers(config.sampling.server)  # a missing key stops the run at its start
    return _opened(config, read_inputs(config))


def _opened(config: Config, inputs: Inputs, save_config: bool = True) -> AbstractContextManager[Job]:
    """The config and the inputs are checked by now, so no error about them waits for torch to be imported."""
    for note in notes(config, inputs):
        say(note)
    remember(config)
    return Job(config, inputs).opened(save_config)


def _rewards(job: Job) -> dict[str, Any]:
    rewards = reward_stage.train_rewards(job)
    if any("held_out" in found for found in rewards.values()):
        show(tables.reward_sheet(rewards))
    for name, found in rewards.items():
        if found.get("share_cut"):
            say(f"{found['share_cut']:.0%} of the labeled replies of '{name}' were cut at sampling.max_new_tokens.")
    if job.config.training.data != "labels":
        reward_stage.refuse_guessing(job, rewards)
    return rewards


def _judges(job: Job) -> dict[str, Any]:
    judges = reward_stage.train_judges(job)
    if any("held_out" in found for found in judges.values()):
        show(tables.reward_sheet(judges))
    reward_stage.refuse_guessing(job, judges)
    job.release_reward_models()
    return judges


def _pseudo_labels(job: Job, rewards: dict[str, Any]) -> dict[str, Any]:
    found = label_stage.pseudo_label(job, rewards)
    say(
        f"{found['prompts']} prompts ({found['prompts_shortened']} shortened) have {found['candidates']} candidates: "
        f"{found['share_cut']:.0%} cut off, {found['share_vetoed']:.1%} vetoed."
    )
    return found


def _adapters(job: Job, pseudo_labels: dict[str, Any]) -> dict[str, Any]:
    job.release_reward_models()
    adapters = distill_stage.distill(job, pseudo_labels)
    job.once(lambda: write_cards(job.folder, {"adapters": adapters}, only_missing=True))
    show(tables.risk_sheet(adapters))
    return adapters


def _evaluation(job: Job, results: dict[str, Any], judges: dict[str, Any]) -> dict[str, Any]:
    rows = evaluate_stage.evaluate(job, results["rewards"] | judges, results["adapters"])
    results = results | figures.summarize(job.config, judges, results["adapters"], rows)
    results["test_labels"] = evaluate_stage.on_test_labels(job, results["adapters"])
    for title in results["evaluation"]:
        for sheet in tables.evaluation_sheets(results, title):
            show(sheet)
    if results["test_labels"]:
        show(tables.test_label_sheet(results))
    job.once(lambda: publish(job.folder, results, rows))
    say(f"The adapters are in {job.folder.adapters}, and the report is {job.folder.reports[0]}.")
    return results
