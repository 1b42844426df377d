"""Align one language model to several competing objectives. docs/python.md describes these names.

They are imported on first use, so that the command line starts without loading torch.
"""

__lazy_modules__ = [
    "align_mol.choosing",
    "align_mol.config",
    "align_mol.config_file",
    "align_mol.inspection",
    "align_mol.pipeline",
    "align_mol.replying",
    "align_mol.reporting",
    "align_mol.suggesting",
    "align_mol.use",
]

from align_mol.choosing import pick
from align_mol.config import Config
from align_mol.config_file import load_config
from align_mol.errors import AlignMolError, NoTradeoffError
from align_mol.inspection import check
from align_mol.pipeline import distill, evaluate, pseudo_label, run, train_rewards
from align_mol.replying import generate, generate_all
from align_mol.reporting import report_page
from align_mol.suggesting import suggest
from align_mol.use import export, load, set_weights

__all__ = [
    "AlignMolError",
    "Config",
    "NoTradeoffError",
    "check",
    "distill",
    "evaluate",
    "export",
    "generate",
    "generate_all",
    "load",
    "load_config",
    "pick",
    "pseudo_label",
    "report_page",
    "run",
    "set_weights",
    "suggest",
    "train_rewards",
]
