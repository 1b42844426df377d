"""Align one language model to several competing objectives. docs/python.md describes these names.

They are imported on first use, so that the command line starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from align_mol.errors import AlignMolError, NoTradeoffError

if TYPE_CHECKING:
    from align_mol.choosing import pick
    from align_mol.config import Config
    from align_mol.config_file import load_config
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

_HOMES = {
    "choosing": ["pick"],
    "config": ["Config"],
    "config_file": ["load_config"],
    "inspection": ["check"],
    "pipeline": ["distill", "evaluate", "pseudo_label", "run", "train_rewards"],
    "replying": ["generate", "generate_all"],
    "reporting": ["report_page"],
    "suggesting": ["suggest"],
    "use": ["export", "load", "set_weights"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"align_mol.{module}"), name)
    raise AttributeError(f"module 'align_mol' has no attribute '{name}'")
