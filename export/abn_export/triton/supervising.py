"""Keeps a repository served: follows its active version without a pause, and restarts a Triton that died."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from abn_core.errors import AbnError
from abn_core.formats.repository import Repository, served_name
from abn_core.support.cache_folder import tree_stamp
from abn_core.support.console import log
from abn_export.triton.server import Ports, Server, serving

_WATCH_SECONDS = 0.25
_POLLED_SECONDS = 5.0  # within which Triton has seen a change to its folder
_LOAD_SECONDS = 600.0
_IDLE_SECONDS = 60.0  # after which no video is taken to be still on an earlier version


class _FaultError(Exception):
    pass


@dataclass
class _Loaded:
    stubs: list[psutil.Process]
    requests: int = -1
    used_at: float = field(default_factory=time.monotonic)


class Updater:
    """The versions in one Triton process."""

    def __init__(self, server: Server, active: Repository) -> None:
        self._server, self.active = server, active
        fingerprint = active.manifest.fingerprint
        self._loaded = {fingerprint: _Loaded(server.stubs(fingerprint))}

    def pause(self) -> None:
        if fault := self._server.fault(stub for each in self._loaded.values() for stub in each.stubs):
            raise _FaultError(fault)
        time.sleep(_WATCH_SECONDS)

    def _states(self, names: Sequence[str]) -> list[str | None]:
        """None for one that Triton has not begun to load, or whose config it refuses."""
        index = self._server.ask("/v2/repository/index", "POST")
        if index is None:  # too busy to answer
            return ["LOADING"]
        entries = {entry["name"]: entry for entry in index if entry.get("reason") != "unloaded"}
        return [entries.get(name, {}).get("state") for name in names]

    def _wait_until_loaded(self, names: Sequence[str]) -> None:
        """Triton tries a model that failed again at each poll, so loading need never end."""
        started_at = loading_at = time.monotonic()
        while set(states := self._states(names)) != {"READY"}:
            self.pause()
            now = time.monotonic()
            loading_at = now if "LOADING" in states else loading_at
            has_failed = "UNAVAILABLE" in states and now > started_at + _POLLED_SECONDS
            if has_failed or now > loading_at + _POLLED_SECONDS or now > started_at + _LOAD_SECONDS:
                raise AbnError("Triton did not load it; its own messages above give the cause.")

    def _wait_for_poll(self, is_seen: Callable[[], bool]) -> None:
        give_up_at = time.monotonic() + 6 * _POLLED_SECONDS
        while not is_seen() and time.monotonic() < give_up_at:
            self.pause()

    def _unload(self, fingerprint: str) -> None:
        """Waits, as Triton would take the same names, back before it has looked, for the old ones."""
        names = self._server.folder.names(fingerprint)
        self._loaded.pop(fingerprint, None)
        self._server.folder.remove(fingerprint)
        self._wait_for_poll(lambda: not {"READY", "LOADING"}.intersection(self._states(names)))

    def _load(self, repository: Repository) -> None:
        fingerprint, folder = repository.manifest.fingerprint, self._server.folder
        leaving = self._server.stubs(fingerprint)  # a client's open connection keeps an unloaded model's alive
        try:
            folder.add(repository)
            self._wait_until_loaded(folder.names(fingerprint))
        except (AbnError, OSError):
            self._unload(fingerprint)
            raise
        self._loaded[fingerprint] = _Loaded([each for each in self._server.stubs(fingerprint) if each not in leaving])

    def activate(self, repository: Repository) -> None:
        manifest, earlier = repository.manifest, self.active.manifest
        if manifest.fingerprint not in self._loaded:
            self._load(repository)
        self._server.folder.activate(manifest)
        self.active, self._loaded[earlier.fingerprint].used_at = repository, time.monotonic()
        config_path = f"/v2/models/{served_name('manifest')}/config"
        self._wait_for_poll(lambda: manifest.fingerprint in str(self._server.ask(config_path)))

    def unload_idle(self) -> None:
        earlier = self._loaded.keys() - {self.active.manifest.fingerprint}
        if not earlier or (statistics := self._server.ask("/v2/models/stats")) is None:
            return
        for fingerprint in earlier:
            loaded = self._loaded[fingerprint]
            entries = (each for each in statistics["model_stats"] if each["name"].endswith(fingerprint))
            if (requests := sum(each["inference_count"] for each in entries)) != loaded.requests:
                loaded.requests, loaded.used_at = requests, time.monotonic()
            elif time.monotonic() - loaded.used_at > _IDLE_SECONDS:
                self._unload(fingerprint)
                log.info("Model %s is no longer used, so it is unloaded.", fingerprint)


class _Follower:
    """Tries each state of the repository once, so that a version that fails is not loaded again and again."""

    def __init__(self) -> None:
        self._tried_stamp = self._last_warning = self._crashed_with = ""

    def check(self, updater: Updater) -> None:
        active = updater.active
        try:
            wanted = Repository.open(active.root)
            if wanted.manifest.fingerprint == active.manifest.fingerprint:
                self._tried_stamp = self._last_warning = ""
            elif (stamp := tree_stamp(active.root)) != self._tried_stamp:
                self._tried_stamp, self._last_warning = stamp, ""
                log.info("Loading version %d.", wanted.version)
                try:
                    updater.activate(wanted)
                except _FaultError:
                    self._note_crash(wanted)
                    raise
                log.info("Ready: model %s, version %d.", wanted.manifest.fingerprint, wanted.version)
        except (AbnError, OSError) as error:
            if str(error) != self._last_warning:
                log.warning("Version %d stays, as the new one cannot be served: %s", active.version, error)
            self._last_warning = str(error)

    def _note_crash(self, wanted: Repository) -> None:
        """The crash may have had another cause, so a version gets a second try."""
        if self._crashed_with != wanted.manifest.fingerprint:
            self._crashed_with, self._tried_stamp = wanted.manifest.fingerprint, ""


def _reopened(repository: Repository) -> Repository:
    """The version that was working or, if an export has moved it away, the active one."""
    with suppress(AbnError):
        return Repository.open(repository.root, repository.version)
    return Repository.open(repository.root)


def supervise(repository: Repository, follows: bool, host: str, ports: Ports, arguments: Sequence[str]) -> None:
    """Until it is interrupted."""
    follower = _Follower()
    while True:
        with serving(repository, host, ports, arguments) as server:
            log.info("Ready: model %s at %s and %s", repository.manifest.fingerprint, server.url(), server.url("http"))
            updater = Updater(server, repository)
            try:
                while True:
                    updater.pause()
                    if follows:
                        follower.check(updater)
                        updater.unload_idle()
            except _FaultError as fault:
                log.warning("%s, so it starts again.", fault)
        repository = _reopened(updater.active)
