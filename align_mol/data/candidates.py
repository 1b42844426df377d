"""Which candidates a run wants for each prompt. A candidate's key says what it is, so stored ones are found again."""

from typing import NamedTuple

from align_mol.config import Config
from align_mol.data.pools import Prompt
from align_mol.storage import fingerprint


class Candidate(NamedTuple):
    key: str
    hint: str = ""
    text: str | None = None  # the user's own, or None if it is to be sampled


def candidates_for(prompt: Prompt, config: Config) -> list[Candidate]:
    """The user's candidates, or else sampled ones, of which the hints share up to half and get one each at least."""
    texts = dict.fromkeys((*prompt.candidates, *prompt.logged))
    own = [Candidate(fingerprint(prompt.key, text), text=text) for text in texts]
    if prompt.candidates:
        return own
    sampling, hints = config.sampling, config.hints
    each = max(sampling.candidates // (2 * len(hints)), 1) if hints else 0
    counts = {"": sampling.candidates - each * len(hints)} | dict.fromkeys(hints, each)
    sampler = [sampling.server.model] if sampling.server else []
    return own + [
        Candidate(fingerprint(prompt.key, sampling.temperature, sampling.top_p, hint, number, *sampler), hint)
        for hint, count in counts.items()
        for number in range(count)
    ]
