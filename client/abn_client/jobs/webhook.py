"""Posts lines to a URL from a thread of its own, so that a slow receiver never holds up a stream."""

import queue
import secrets
import threading
from typing import Self
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from abn_client.pipeline.alerts import Line
from abn_core.errors import UsageError
from abn_core.support.addresses import is_loopback
from abn_core.support.console import log

_WAITING_LINES = 10_000
_TIMEOUT_SECONDS, _CLOSE_SECONDS = 5.0, 15.0
_RETRIES = Retry(  # about two minutes
    total=12,
    backoff_factor=0.25,
    backoff_max=15,
    status_forcelist=(408, 425, 429, 500, 502, 503, 504),
    allowed_methods=None,
    respect_retry_after_header=False,
    raise_on_status=False,
)


class Webhook:
    """Messages name only the host, as the rest of such a URL is usually its secret."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            requests.Request("POST", url).prepare()
        except ValueError:
            parts = None
        if not parts or parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("--webhook takes an http:// or https:// URL.")
        self._url, self._host = url, parts.hostname
        self._session = requests.Session()
        self._session.trust_env = not is_loopback(parts.hostname)  # a proxy cannot reach this machine's loopback
        self._session.mount(f"{parts.scheme}://", HTTPAdapter(max_retries=_RETRIES))
        self._waiting: queue.SimpleQueue[Line | None] = queue.SimpleQueue()
        self._given, self._delivered = 0, 0
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def post(self, line: Line) -> None:
        self._given += 1
        if self._waiting.qsize() < _WAITING_LINES:
            self._waiting.put(line)

    def _failure(self, line: Line) -> str | None:
        headers = {"Idempotency-Key": secrets.token_hex(16)}  # the same in each retry
        try:
            with self._session.post(
                self._url, json=line, headers=headers, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True
            ) as answer:
                return None if answer.status_code < 300 else f"status {answer.status_code}"
        except requests.RequestException as error:
            return type(error).__name__

    def _work(self) -> None:
        for line in iter(self._waiting.get, None):
            if failure := self._failure(line):
                log.warning("The webhook at %s did not take a line (%s).", self._host, failure)
            else:
                self._delivered += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.put(None)
        self._thread.join(_CLOSE_SECONDS)
        if missed := self._given - self._delivered:
            log.warning("%d of %d lines did not reach the webhook at %s.", missed, self._given, self._host)
