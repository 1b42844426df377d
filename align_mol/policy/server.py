"""Chat completions from an OpenAI-compatible server, a bounded number at a time, with retries."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import urllib3

from align_mol.config import Server
from align_mol.errors import AlignMolError

RETRIES = urllib3.Retry(5, backoff_factor=1, status_forcelist=(408, 429, 500, 502, 503, 504), allowed_methods=None)
_TIMEOUT = urllib3.Timeout(connect=10, read=600)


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
