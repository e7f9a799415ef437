"""Runs routes on one or more Triton servers, sharing the load and failing over."""

import itertools
import json
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from abn_client.runners.base import ModelChangedError, Runner, RunnerError
from abn_client.runners.connections import CONTROL_SECONDS, CallFailedError, Connection, ServerBusyError, connect
from abn_client.runners.endpoint import AUTHORIZATION_VARIABLE, ConnectionOptions, Endpoint
from abn_core.formats.repository import Manifest, served_name
from abn_core.stages import Arrays
from abn_core.support.console import log

_REQUESTS_PER_SERVER = 3
_REST_SECONDS = 15.0  # a failed server is asked last for this long
_BUSY_SECONDS = 300.0
_FIRST_BACK_OFF_SECONDS, _LAST_BACK_OFF_SECONDS = 0.1, 2.0
_FRESH_SECONDS = 0.25  # for which an answer about the active model holds
_MANIFEST_REQUEST = {"request": np.zeros(1, np.uint8)}

T = TypeVar("T")


def fetch_assets(connection: Connection, origin: Endpoint, *names: str, pin: str = "") -> tuple[Manifest, Arrays]:
    """Of the active model, or of the one with the fingerprint `pin`."""
    seconds = CONTROL_SECONDS * (8 if names else 1)
    assets = connection.infer(served_name("manifest", pin), _MANIFEST_REQUEST, ["manifest", *names], seconds)
    return Manifest.parse(json.loads(assets["manifest"].tobytes()), f"The model at {origin}"), assets


def _explained(endpoint: Endpoint, error: Exception) -> str:
    cause = str(error)
    if isinstance(error, ServerBusyError):
        return f"{endpoint} is overloaded"
    if served_name("manifest") in cause:
        return f"{endpoint} serves no ABN model"
    return f"{endpoint} " + ("refused the connection" if "onnection refused" in cause else f"failed ({cause})")


def _failure(failures: dict[Endpoint, Exception]) -> RunnerError:
    if changed := [error for error in failures.values() if isinstance(error, ModelChangedError)]:
        return changed[0]
    causes = "; ".join(itertools.starmap(_explained, failures.items()))
    if any(isinstance(error, CallFailedError) and error.is_denied for error in failures.values()):
        return RunnerError(f"Access denied: {causes}. Check {AUTHORIZATION_VARIABLE} and the client certificate.")
    return RunnerError(f"No server answers: {causes}. Start one with `abn-serve`, or check --url and --timeout.")


@contextmanager
def single_use(endpoint: Endpoint, options: ConnectionOptions) -> Iterator[Connection]:
    """A connection whose failure is reported at once, without retries."""
    try:
        connection = connect(endpoint, options)
        try:
            yield connection
        finally:
            connection.close()
    except CallFailedError as error:
        raise _failure({endpoint: error}) from None


def served_manifest(endpoints: Sequence[Endpoint], options: ConnectionOptions) -> Manifest:
    """From the first server that answers."""
    errors = []
    for endpoint in endpoints:
        try:
            with single_use(endpoint, options) as connection:
                return fetch_assets(connection, endpoint)[0]
        except RunnerError as error:
            errors.append(error)
    raise RunnerError(str(errors[0]) + (f" The other {len(errors) - 1} failed too." if len(errors) > 1 else ""))


class TritonRunner(Runner):
    """Keeps to the model that it first saw. Requests are stateless, so any server with that model can take any."""

    def __init__(self, urls: Sequence[str], options: ConnectionOptions) -> None:
        self.endpoints, self.options = list(dict.fromkeys(Endpoint.parse(url, options) for url in urls)), options
        self.manifest = served_manifest(self.endpoints, options)
        self.description = f"Triton at {', '.join(map(str, self.endpoints))}"
        if self.manifest.config.extractor:
            self.batch_groups = self.manifest.cpu_batch_groups  # a busy server merges requests into larger batches
        self._local, self._turns = threading.local(), itertools.count()
        self._failed_at: dict[Endpoint, float] = {}
        self._has_met_overload, self._checked_at = False, time.monotonic()
        super().__init__(_REQUESTS_PER_SERVER * len(self.endpoints))

    def _connections(self) -> dict[Endpoint, Connection]:
        return self._local.__dict__.setdefault("connections", {})

    def _assets(self, connection: Connection, endpoint: Endpoint, *names: str) -> Arrays:
        manifest, assets = fetch_assets(connection, endpoint, *names, pin=connection.pin)
        if manifest.fingerprint != self.manifest.fingerprint:
            raise ModelChangedError(f"{endpoint} has model {manifest.fingerprint}, not {self.manifest.fingerprint}.")
        return assets

    def _attempt(self, endpoint: Endpoint, call: Callable[[Connection, Endpoint], T]) -> T:
        connections = self._connections()
        try:
            if endpoint not in connections:
                connection = connections[endpoint] = connect(endpoint, self.options)
                if connection.control("is_model_ready", served_name("manifest", self.manifest.fingerprint)):
                    connection.pin = self.manifest.fingerprint
                self._assets(connection, endpoint)
            return call(connections[endpoint], endpoint)
        except (CallFailedError, ModelChangedError) as error:
            if endpoint in connections and not isinstance(error, ServerBusyError):
                connections.pop(endpoint).close(is_healthy=isinstance(error, ModelChangedError))
            raise

    def _is_resting(self, endpoint: Endpoint) -> bool:
        return time.monotonic() - self._failed_at.get(endpoint, -np.inf) < _REST_SECONDS

    def _in_order(self) -> list[Endpoint]:
        turn = next(self._turns) % len(self.endpoints)
        rotated = self.endpoints[turn:] + self.endpoints[:turn]
        return sorted(rotated, key=self._is_resting)

    def _patience_seconds(self, error: Exception) -> float:
        """A server that is only busy is worth a longer wait."""
        return self.options.retry_seconds + (_BUSY_SECONDS if isinstance(error, ServerBusyError) else 0)

    def _note_failure(self, endpoint: Endpoint, error: Exception) -> None:
        is_busy = isinstance(error, ServerBusyError)
        is_news = not self._has_met_overload if is_busy else endpoint not in self._failed_at
        if is_news and not self.closing.is_set():
            log.warning("%s", error if isinstance(error, RunnerError) else f"{_explained(endpoint, error)}; trying on.")
        self._failed_at[endpoint] = time.monotonic()
        self._has_met_overload |= is_busy

    def _with_failover(self, call: Callable[[Connection, Endpoint], T]) -> T:
        give_up_at, back_off_seconds = np.inf, _FIRST_BACK_OFF_SECONDS
        while True:
            failures: dict[Endpoint, Exception] = {}
            for endpoint in self._in_order():
                try:
                    result = self._attempt(endpoint, call)
                except (CallFailedError, ModelChangedError) as error:
                    failures[endpoint] = error
                    give_up_at = min(give_up_at, time.monotonic() + self._patience_seconds(error))
                    self._note_failure(endpoint, error)
                else:
                    self._failed_at.pop(endpoint, None)
                    return result
            is_final = all(not isinstance(error, CallFailedError) or error.is_denied for error in failures.values())
            if (
                is_final
                or time.monotonic() > give_up_at
                or self.closing.wait(back_off_seconds * random.uniform(0.5, 1))
            ):
                raise _failure(failures)
            back_off_seconds = min(2 * back_off_seconds, _LAST_BACK_OFF_SECONDS)

    def _is_active_anywhere(self) -> bool:
        """True too when no server answers. One that has just failed is not waited for."""
        answers = []
        for endpoint in self.endpoints:
            if not self._is_resting(endpoint):
                try:
                    answers.append(self._attempt(endpoint, fetch_assets)[0].fingerprint == self.manifest.fingerprint)
                except ModelChangedError:
                    answers.append(False)
                except CallFailedError as error:
                    self._note_failure(endpoint, error)
        return any(answers) or not answers

    def is_superseded(self) -> bool:
        if time.monotonic() - self._checked_at < _FRESH_SECONDS:
            return False
        is_active = self.run("manifest", _MANIFEST_REQUEST, ["is_active"])["is_active"][0]  # workers hold connections
        self._checked_at = time.monotonic() if is_active else -np.inf
        return not is_active

    def _execute(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        if route == "manifest":
            return {"is_active": np.array([self._is_active_anywhere()])}
        wanted = [*outputs, *(stage.fingerprint.name for stage in self.manifest.route(route))]

        def call(connection: Connection, endpoint: Endpoint) -> Arrays:
            with self.timings.measure(f"{route} requests"):
                model = served_name(route, connection.pin)
                answer = connection.infer(model, inputs, wanted, self.options.timeout_seconds)
            self._check_fingerprints(answer, str(endpoint))
            return {name: answer[name] for name in outputs}

        return self._with_failover(call)

    def asset(self, name: str) -> bytes:
        try:
            return self._with_failover(lambda connection, endpoint: self._assets(connection, endpoint, name))[
                name
            ].tobytes()
        finally:
            self._leave_thread()

    def _leave_thread(self) -> None:
        while self._connections():
            self._connections().popitem()[1].close()
