"""Which reward functions and servers the user has run before.

A run folder may come from someone else, and its saved config can name code to execute, or a server and a key to send
it. So `evaluate` takes those from a saved config only if this user's own config has named them, or with `trust`.
"""

from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from align_mol.config import Config
from align_mol.errors import AlignMolError
from align_mol.storage import fingerprint


def _markers(config: Config) -> dict[str, Path]:
    actions = []
    for reward in config.rewards.values():
        if isinstance(reward.function, str):
            actions.append(f"execute {reward.function}")
        if server := reward.rubric and reward.rubric.server:
            actions.append(f"send replies{f' and ${server.api_key_env}' * bool(server.api_key_env)} to {server.url}")
    return {action: user_state_path("align_mol") / "trusted" / fingerprint(action) for action in actions}


def remember(config: Config) -> None:
    for marker in _markers(config).values():
        with suppress(OSError):  # with no home to write to, `evaluate` asks for `trust`
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def require(saved: Config, used: Config) -> None:
    """Refuse what `used` takes over from a `saved` config, unless it is known."""
    taken = _markers(saved).items() & _markers(used).items()
    if new := sorted(action for action, marker in taken if not marker.exists()):
        raise AlignMolError(f"This run's config would {', and '.join(new)}. If you trust it, add --trust.")
