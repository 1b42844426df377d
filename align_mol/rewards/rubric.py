"""A language model that answers a question about each reply. The chances of its answers give a soft score."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from align_mol.config import Reward, Rubric, Server
from align_mol.core.preferences import Comparisons
from align_mol.data.conversations import Messages
from align_mol.errors import AlignMolError
from align_mol.policy import server
from align_mol.policy.packing import Tree, batches
from align_mol.policy.source import ModelSource
from align_mol.rewards.base import Context, HeldOut, Replies, RewardModel, as_it_is, checked
from align_mol.terminal import progress, say

_RUBRIC_TOKENS = 512  # room for the question, beside the prompt and the reply


def _question(rubric: Rubric, messages: Messages, reply: str) -> Messages:
    """The question comes last, because a text that is too long loses its start."""
    turns = "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in messages)
    ask = f"{rubric.question}\nAnswer with just one of: {', '.join(rubric.answers)}."
    return [
        {"role": "user", "content": f"<conversation>\n{turns}\n</conversation>\n\n<reply>\n{reply}\n</reply>\n\n{ask}"}
    ]


def _log_odds(log_chances: Tensor) -> Tensor:
    """From [replies, answers], worst first, the log-odds of the expected answer on a scale from 0 to 1."""
    levels = torch.linspace(0, 1, log_chances.shape[1])
    return (log_chances + levels.log()).logsumexp(1) - (log_chances + (1 - levels).log()).logsumexp(1)


class _Local:
    def __init__(self, context: Context, rubric: Rubric) -> None:
        config, source = context.config, ModelSource.locate(rubric.model) if rubric.model else context.source
        self.chat = source.chat(config.max_prompt_tokens + 2 * config.sampling.max_new_tokens + _RUBRIC_TOKENS, 1)
        self.policy = context.language_model(source)
        self.tokens = [self._spellings(answer) for answer in rubric.answers]

    def _spellings(self, answer: str) -> list[int]:
        forms = {space + form for space in ("", " ") for form in (answer, answer.lower(), answer.capitalize())}
        encoded = [self.chat.tokenizer.encode(form, add_special_tokens=False) for form in forms]
        # Some tokenizers put a token of white space before a digit.
        spelled = [[token for token in ids if self.chat.tokenizer.decode(token).strip()] for ids in encoded]
        if not (tokens := sorted({ids[0] for ids in spelled if len(ids) == 1})):
            raise AlignMolError(f"rubric.answers: '{answer}' is more than one token. Use a short word or a digit.")
        return tokens

    @torch.no_grad()
    def __call__(self, questions: list[Messages]) -> Tensor:
        fitted = [self.chat.fit_prompt(question) for question in questions]
        if count := sum(shortened for _, shortened in fitted):
            say(f"{count} of {len(fitted)} texts were shortened to the rubric's {self.chat.max_prompt_tokens} tokens.")
        trees, found = [Tree(ids[:-1], [ids[-1:]]) for ids, _ in fitted], []
        with progress("Asking the rubric", len(trees)) as advance:
            for batch in batches([tree.size for tree in trees], self.policy.batch_tokens):
                logits = self.policy.forward(trees[batch])[0].float()
                found += torch.stack([logits[:, tokens].logsumexp(1) for tokens in self.tokens], 1).tolist()
                advance(len(logits))
        return torch.tensor(found)


def _remote(endpoint: Server, rubric: Rubric, questions: list[Messages]) -> Tensor:
    """An answer that is not among the 20 likeliest tokens gets the chance of the last of them."""
    options = {"max_tokens": 1, "temperature": 1, "logprobs": True, "top_logprobs": 20}
    found = []
    for choice in server.complete(endpoint, ({"messages": question, **options} for question in questions)):
        try:
            top = [
                (t["token"].strip().casefold(), t["logprob"]) for t in choice["logprobs"]["content"][0]["top_logprobs"]
            ]
        except (LookupError, TypeError):
            raise AlignMolError(f"{endpoint.url} returns no token probabilities, which a rubric needs.") from None
        given = [[value for token, value in top if token == answer.casefold()] for answer in rubric.answers]
        if not any(given):
            raise AlignMolError(
                f"{endpoint.model} does not start with any of {', '.join(rubric.answers)}, but with "
                f"{[token for token, _ in top[:3]]}. Use a model that answers without thinking first."
            )
        least = max(min(value for _, value in top), -30.0)  # OpenAI writes −9999 for a tiny chance
        found.append([max(float(torch.tensor(values).logsumexp(0)), least) for values in given])
    return torch.tensor(found)


def version(context: Context, reward: Reward) -> Any:
    assert reward.rubric
    rubric = reward.rubric
    if rubric.server:
        server.headers(rubric.server)  # a missing key stops the run at its start
        return [rubric.question, rubric.answers, rubric.server.url, rubric.server.model]
    return [
        rubric.question,
        rubric.answers,
        (ModelSource.locate(rubric.model) if rubric.model else context.source).version,
    ]


def fit(replies: Replies, pairs: Comparisons, reward: Reward, folder: Path) -> HeldOut:
    return as_it_is(load(replies.context, reward, folder), replies, pairs, reward)


def load(context: Context, reward: Reward, folder: Path) -> RewardModel:
    assert reward.rubric
    rubric = reward.rubric
    ask = partial(_remote, rubric.server, rubric) if rubric.server else _Local(context, rubric)

    def score(replies: Replies) -> Tensor:
        questions = [_question(rubric, messages, text) for messages, text in replies.texts()]
        return checked(_log_odds(ask(questions)), replies, "The rubric")

    return score
