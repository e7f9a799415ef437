"""Starts and stops a Triton process."""

import http.client
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import psutil

from abn_core.errors import AbnError
from abn_core.formats.repository import Repository
from abn_core.support.addresses import host_and_port, is_loopback, listening
from abn_core.support.cache_folder import cache_directory
from abn_core.support.console import log
from abn_core.support.hardware import gpu_name
from abn_export.triton.install import Triton, find_triton
from abn_export.triton.served_folder import ServedFolder

# One limit an attempt. The Python backend aborts or hangs if a model's process is held up for a second as it loads.
_START_SECONDS = (60, 180, 600)
_STUB_GRACE_SECONDS = 0.25
_DRAIN_SECONDS = 3
_STOP_SECONDS = _DRAIN_SECONDS + 5  # an open gRPC stream can hold Triton for good
_NO_GPU_NOTICE = re.compile(rb"(?i)cuda ?driver|pinned (system )?memory")  # logged as errors, though all is well
# Asks Linux to kill Triton if we are killed, then becomes Triton.
_DIE_WITH_PARENT = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"


@dataclass(frozen=True)
class Ports:
    grpc: int = 8001
    http: int = 8000
    metrics: int = 8002

    @classmethod
    def free(cls) -> Self:
        with ExitStack() as stack:
            return cls(
                *(stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3))
            )


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _ask(host: str, port: int, method: str, path: str) -> Any:
    """Triton's answer over HTTP, or None if there is no good one."""
    connection = http.client.HTTPConnection({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port, timeout=2)
    try:
        connection.request(method, path)
        answer = connection.getresponse()
        return json.loads(answer.read() or "{}") if answer.status == http.HTTPStatus.OK else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    host: str
    ports: Ports
    folder: ServedFolder

    def stubs(self, fingerprint: str) -> list[psutil.Process]:
        """One for each instance of that model's parts on the Python backend."""
        found = []
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children():
                with suppress(psutil.Error):
                    found += [child] if fingerprint in " ".join(child.cmdline()) else []
        return found

    def fault(self, stubs: Iterable[psutil.Process]) -> str | None:
        """What died, if anything. Triton stays ready when a stub dies, and never replaces it."""
        if self.process.poll() is None:
            if all(map(_is_alive, stubs)):
                return None
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_STUB_GRACE_SECONDS)  # stubs also go when Triton itself does
        if self.process.returncode is None:
            return "A model's process died"
        if self.process.returncode >= 0:
            raise AbnError(f"Triton stopped by itself, with status {self.process.returncode}. See its messages above.")
        return f"Triton died ({signal.strsignal(-self.process.returncode)})"

    def ask(self, path: str, method: str = "GET") -> Any:
        return _ask(self.host, self.ports.http, method, path)

    def url(self, protocol: str = "grpc") -> str:
        return f"{protocol}://{host_and_port(self.host, getattr(self.ports, protocol))}"


def _check_ports(host: str, ports: Ports) -> None:
    with ExitStack() as stack:
        for name, port in vars(ports).items():
            stack.enter_context(listening(host, port, f"--{name}-port"))


def _command(triton: Triton, models: Path, host: str, ports: Ports, region_prefix: str) -> list[str]:
    options: dict[str, object] = {
        "model-repository": models,
        # Unlike `explicit`, this leaves the API that loads and unloads models closed.
        "model-control-mode": "poll",
        "repository-poll-secs": 1,
        "strict-readiness": "false",  # or a version that is loading, or failed to, would make the server unready
        "backend-directory": triton.backends,
        "backend-config": f"python,shm-region-prefix-name={region_prefix}",
        "exit-timeout-secs": _DRAIN_SECONDS,
        "allow-gpu-metrics": "true" if gpu_name() else "false",
        "log-info": "false",
    }
    for name, port in vars(ports).items():
        options |= {f"{name}-address": f"[{host}]" if name == "grpc" and ":" in host else host, f"{name}-port": port}
    if is_loopback(host) and not triton.is_bundled and triton.has_option("--allow-client-shm"):
        options["allow-client-shm"] = "true"  # newer releases turn it off by default
    return [
        str(triton.executable),
        "--disable-auto-complete-config",
        *(f"--{key}={value}" for key, value in options.items()),
    ]


def _relay_messages(output: IO[bytes]) -> None:
    with output:
        for line in output:
            if gpu_name() or not _NO_GPU_NOTICE.search(line):
                os.write(2, line)


def _stop(process: subprocess.Popen[bytes], region_prefix: str) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # also the backend's helper processes
        process.wait()
        for region in Path("/dev/shm").glob(f"{region_prefix}*"):
            region.unlink(missing_ok=True)


@contextmanager
def _running(command: list[str], environment: dict[str, str], region_prefix: str) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen(
        [sys.executable, "-c", _DIE_WITH_PARENT, *command],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    relay = threading.Thread(target=_relay_messages, args=(process.stdout,), daemon=True)
    relay.start()
    try:
        yield process
    finally:
        _stop(process, region_prefix)
        relay.join(1)


def _becomes_ready(process: subprocess.Popen[bytes], host: str, port: int, limit_seconds: float) -> bool:
    deadline = time.monotonic() + limit_seconds
    while _ask(host, port, "GET", "/v2/health/ready") is None:
        if process.poll() is not None or time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


@contextmanager
def serving(
    repository: Repository, host: str = "127.0.0.1", ports: Ports | None = None, arguments: Sequence[str] = ()
) -> Iterator[Server]:
    """Yields once every model is ready. Without `ports`, free ones are chosen."""
    ports = ports or Ports.free()
    _check_ports(host, ports)
    triton, region_prefix = find_triton(), f"abn_server_{secrets.token_hex(6)}_"
    if triton.is_bundled and not is_loopback(host):
        log.warning("The bundled Triton 2.51 is old and has no authentication. Expose a current image instead.")
    with tempfile.TemporaryDirectory(prefix="served-", dir=cache_directory()) as home:
        folder = ServedFolder(Path(home), triton.backends)
        log.info("%s", folder.add(repository))
        folder.activate(repository.manifest)
        command = [*_command(triton, folder.path, host, ports, region_prefix), *arguments]
        for attempt, limit_seconds in enumerate(_START_SECONDS, start=1):
            with _running(command, triton.environment, region_prefix) as process:
                if _becomes_ready(process, host, ports.http, limit_seconds):
                    yield Server(process, host, ports, folder)
                    return
                status = process.poll()
            if status is None:
                failure = f"Triton was not ready after {limit_seconds} s"
            elif status < 0:
                failure = f"Triton died while loading ({signal.strsignal(-status)})"
            else:
                raise AbnError("Triton did not start. Its own messages above give the cause.")
            if attempt == len(_START_SECONDS):
                raise AbnError(f"{failure}, on the last of {attempt} tries. Check the free memory and /dev/shm.")
            log.warning("%s, so it starts again.", failure)
