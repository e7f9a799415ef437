"""One thread's connection to one Triton server, over a gRPC stream or HTTP. Every call has a deadline."""

import os
import queue
import re
import secrets
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from abn_client.runners.endpoint import ConnectionOptions, Endpoint
from abn_core.errors import first_line
from abn_core.stages import Arrays
from abn_core.support.addresses import is_loopback

CONTROL_SECONDS = 4.0
_SHARED_FOLDER = Path("/dev/shm")
_REGION_NAME = re.compile(r"abn_client_(?P<process_id>[0-9]+)_[0-9a-f]{16}")
_SHARED_FROM_BYTES = 1 << 17
_UNREGISTER_ATTEMPTS = 3
_DENIALS = ("401", "403", "StatusCode.UNAUTHENTICATED", "StatusCode.PERMISSION_DENIED")


class CallFailedError(Exception):
    def __init__(self, cause: str, is_denied: bool = False) -> None:
        super().__init__(cause)
        self.is_denied = is_denied


class ServerBusyError(CallFailedError):
    """A queue was full, and the request was refused."""


def _is_abandoned(region_name: str) -> bool:
    if not (match := _REGION_NAME.fullmatch(region_name)):
        return False
    return not (_SHARED_FOLDER / region_name).exists() or not Path("/proc", match["process_id"]).exists()


class Connection(ABC):
    _library: Any
    _client: Any
    pin = ""  # the fingerprint in the names of the models to call, if the server has such names

    def __init__(self, endpoint: Endpoint, options: ConnectionOptions) -> None:
        self._endpoint, self._options = endpoint, options
        self._may_share = options.shared_memory and is_loopback(endpoint.host) and _SHARED_FOLDER.is_dir()
        self._region: SharedMemory | None = None

    @abstractmethod
    def _send(self, model: str, inputs: list[Any], outputs: list[Any], timeout_seconds: float) -> Any: ...

    @abstractmethod
    def _control(self, method: str, *arguments: Any) -> Any:
        """A call other than inference; its answer as JSON."""

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except CallFailedError:
            raise
        except Exception as error:  # Triton's, gRPC's, the socket's or TLS's: all mean that this call failed
            status = error.status() if hasattr(error, "status") else None
            cause = "no answer in time" if isinstance(error, TimeoutError | queue.Empty) else first_line(error)
            if "Exceeds maximum queue size" in str(error):
                raise ServerBusyError(cause) from None
            raise CallFailedError(self._options.redacted(cause), str(status) in _DENIALS) from None

    def control(self, method: str, *arguments: Any) -> Any:
        with self._failures():
            return self._control(method, *arguments)

    def _release_region(self, tell_server: bool) -> None:
        region, self._region = self._region, None
        if region:
            region.close()
            with suppress(FileNotFoundError):
                region.unlink()
            if tell_server:
                self._unregister_abandoned_regions()

    def _unregister_abandoned_regions(self) -> None:
        """Ours, once unlinked, and any that a killed client left."""
        for _ in range(_UNREGISTER_ATTEMPTS):
            try:
                status = self.control("get_system_shared_memory_status")
            except CallFailedError:
                return
            names = status.get("regions", {}) if isinstance(status, dict) else [each["name"] for each in status]
            is_clean = True
            for name in filter(_is_abandoned, names):
                with suppress(OSError):
                    (_SHARED_FOLDER / name).unlink()
                try:
                    self.control("unregister_system_shared_memory", name)
                except CallFailedError:  # Triton 2.51 counts a region as in use for a moment after its answer
                    is_clean = False
            if is_clean:
                return
            time.sleep(0.05)

    def _shared_region(self, size_bytes: int) -> SharedMemory | None:
        if (
            self._may_share
            and size_bytes >= _SHARED_FROM_BYTES
            and (not self._region or self._region.size < size_bytes)
        ):
            self._release_region(tell_server=True)
            if shutil.disk_usage(_SHARED_FOLDER).free < 8 * size_bytes:  # writing to a full one kills the process
                return None
            try:
                name = f"abn_client_{os.getpid()}_{secrets.token_hex(8)}"
                self._region = region = SharedMemory(name, create=True, size=size_bytes)
                self.control("register_system_shared_memory", region.name, f"/{region.name}", size_bytes)
            except (CallFailedError, OSError):  # as behind a tunnel, or in a container of its own
                self._may_share = False
                self._release_region(tell_server=False)
                return None
        return self._region if size_bytes >= _SHARED_FROM_BYTES else None

    def infer(self, model: str, inputs: Arrays, outputs: Sequence[str], timeout_seconds: float) -> Arrays:
        region, offset, tensors = self._shared_region(sum(array.nbytes for array in inputs.values())), 0, []
        for name, array in inputs.items():
            tensors.append(tensor := self._library.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
            if region:
                np.ndarray(array.shape, array.dtype, region.buf, offset)[...] = array
                tensor.set_shared_memory(region.name, array.nbytes, offset)
                offset += array.nbytes
            else:
                tensor.set_data_from_numpy(array)
        with self._failures():
            result = self._send(model, tensors, list(map(self._library.InferRequestedOutput, outputs)), timeout_seconds)
            arrays = {name: result.as_numpy(name) for name in outputs}
        if missing := [name for name, array in arrays.items() if array is None or not array.size]:
            raise CallFailedError(f"its answer lacks {missing[0]}")
        return arrays

    def close(self, is_healthy: bool = True) -> None:
        self._release_region(tell_server=is_healthy)
        with suppress(Exception):
            self._close_client()

    def _close_client(self) -> None:
        self._client.close()


class GrpcConnection(Connection):
    def __init__(self, endpoint: Endpoint, options: ConnectionOptions) -> None:
        import tritonclient.grpc

        super().__init__(endpoint, options)
        self._library, self._is_streaming = tritonclient.grpc, False
        self._answers: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        self._client = self._library.InferenceServerClient(
            endpoint.address,
            ssl=endpoint.uses_tls,
            root_certificates=options.ca_certificate,
            private_key=options.client_key,
            certificate_chain=options.client_certificate,
            channel_args=[
                ("grpc.max_send_message_length", -1),
                ("grpc.max_receive_message_length", 1 << 30),
                ("grpc.use_local_subchannel_pool", 1),  # or a new connection inherits the old one's back-off
                ("grpc.enable_http_proxy", int(not is_loopback(endpoint.host))),
            ],
        )

    def _send(self, model: str, inputs: list[Any], outputs: list[Any], timeout_seconds: float) -> Any:
        if not self._is_streaming:
            self._control("is_server_live")  # a stream would report a refused connection only vaguely
            self._client.start_stream(
                lambda result, error: self._answers.put((result, error)), headers=self._options.headers
            )
            self._is_streaming = True
        self._client.async_stream_infer(model, inputs, outputs=outputs)
        result, error = self._answers.get(timeout=timeout_seconds)
        if error:
            raise error
        return result

    def _control(self, method: str, *arguments: Any) -> Any:
        as_json = {"as_json": True} if method.startswith("get_") else {}
        return getattr(self._client, method)(
            *arguments, headers=self._options.headers, client_timeout=CONTROL_SECONDS, **as_json
        )

    def _close_client(self) -> None:
        self._client.stop_stream(cancel_requests=True)
        super()._close_client()


class HttpConnection(Connection):
    def __init__(self, endpoint: Endpoint, options: ConnectionOptions) -> None:
        import gevent.ssl
        import tritonclient.http

        def tls_context(**_: Any) -> Any:
            context = gevent.ssl.create_default_context(cafile=options.ca_certificate)
            if options.client_certificate:
                context.load_cert_chain(options.client_certificate, options.client_key)
            return context

        super().__init__(endpoint, options)
        self._library = tritonclient.http
        with self._failures():
            self._client = self._library.InferenceServerClient(
                endpoint.address + endpoint.path,
                connection_timeout=CONTROL_SECONDS,
                network_timeout=max(options.timeout_seconds, CONTROL_SECONDS),
                ssl=endpoint.uses_tls,
                ssl_context_factory=tls_context if endpoint.uses_tls else None,
            )

    def _call(self, timeout_seconds: float, method: str, *arguments: Any, **options: Any) -> Any:
        import gevent

        with gevent.Timeout(timeout_seconds, TimeoutError):  # the whole call, where the socket's is for each read
            return getattr(self._client, method)(*arguments, headers=self._options.headers, **options)

    def _send(self, model: str, inputs: list[Any], outputs: list[Any], timeout_seconds: float) -> Any:
        return self._call(timeout_seconds, "infer", model, inputs, outputs=outputs)

    def _control(self, method: str, *arguments: Any) -> Any:
        return self._call(CONTROL_SECONDS, method, *arguments)


def connect(endpoint: Endpoint, options: ConnectionOptions) -> Connection:
    return (GrpcConnection if endpoint.scheme.startswith("grpc") else HttpConnection)(endpoint, options)
