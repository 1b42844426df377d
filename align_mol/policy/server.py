"""Chat completions from an OpenAI-compatible server, a bounded number at a time, with retries."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import urllib3

from align_mol.config import Sampling, Server
from align_mol.data.conversations import Messages
from align_mol.data.tokens import Chat, Reply
from align_mol.errors import AlignMolError

RETRIES = urllib3.Retry(5, backoff_factor=1, status_forcelist=(408, 429, 500, 502, 503, 504), allowed_methods=None)
_TIMEOUT = urllib3.Timeout(connect=10, read=600)
_REPEATS = 12  # so many second tries, all with the first reply again, show a server that does not sample


def headers(server: Server) -> dict[str, str]:
    """Only the key that the config names is ever sent."""
    if server.api_key_env is None:
        return {}
    if not os.environ.get(server.api_key_env):
        raise AlignMolError(f"Set the environment variable {server.api_key_env} to the key for {server.url}.")
    return {"Authorization": f"Bearer {os.environ[server.api_key_env].strip()}"}


def complete(server: Server, requests: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first of the `choices` for each request."""
    url, sent = f"{server.url.rstrip('/')}/chat/completions", headers(server)

    def ask(request: dict[str, Any]) -> dict[str, Any]:
        try:
            response = http.request("POST", url, json={"model": server.model, **request}, headers=sent, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise AlignMolError(f"No answer from {url}: {getattr(error, 'reason', error)}") from None
        try:
            return dict(response.json()["choices"][0])
        except (ValueError, LookupError, TypeError):
            raise AlignMolError(f"{url} answered with status {response.status}: {response.data[:300]!r}") from None

    with (
        urllib3.PoolManager(maxsize=server.concurrency, retries=RETRIES, timeout=_TIMEOUT) as http,
        ThreadPoolExecutor(server.concurrency) as threads,
    ):
        return list(threads.map(ask, requests))


def sample(server: Server, chat: Chat, settings: Sampling, asked: Sequence[tuple[Messages, list[int]]]) -> list[Reply]:
    """A reply for each prompt and seed, in our model's tokens. Each is a request, since not all servers take `n`."""
    options = {"max_tokens": settings.max_new_tokens, "temperature": settings.temperature, "top_p": settings.top_p}
    # OpenAI's own API refuses this field, so it goes only where it matters.
    thinking = {"chat_template_kwargs": {"enable_thinking": False}} if chat.can_think else {}
    requests = [{"messages": m, "seed": seed % 2**31, **options, **thinking} for m, seeds in asked for seed in seeds]
    replies = [_reply(server, chat, choice) for choice in complete(server, requests)]
    owners = [index for index, (_, seeds) in enumerate(asked) for _ in seeds]
    distinct = {(owner, reply.text) for owner, reply in zip(owners, replies, strict=True)}
    if len(distinct) == len(asked) <= len(replies) - _REPEATS:
        raise AlignMolError(
            f"{server.url} gives the same reply every time that it is asked. Turn sampling on there: "
            "`transformers serve` needs `do_sample: true` in the model's generation_config.json."
        )
    return replies


def _reply(server: Server, chat: Chat, choice: dict[str, Any]) -> Reply:
    message = choice.get("message")
    if not isinstance(message, dict) or not isinstance(text := message.get("content") or "", str):
        raise AlignMolError(f"{server.url} sent a choice with no text: {str(choice)[:300]}")
    if message.get("reasoning_content") or message.get("reasoning") or text.lstrip().startswith("<think>"):
        raise AlignMolError(f"{server.model} thinks before it replies. Start the server with thinking off.")
    return chat.written(text.strip(), cut=choice.get("finish_reason") == "length")
