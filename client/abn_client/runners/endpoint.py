"""Where a server is, and how to talk to it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from abn_core.errors import UsageError
from abn_core.support.addresses import host_and_port, is_loopback

AUTHORIZATION_VARIABLE = "ABN_AUTHORIZATION"
_DEFAULT_PORTS = {"grpc": 8001, "grpcs": 443, "http": 8000, "https": 443}


@dataclass(frozen=True)
class ConnectionOptions:
    """How to talk to Triton.

    Attributes:
        timeout_seconds: For one request.
        retry_seconds: How long to keep trying once no server answers.
        shared_memory: Whether frames may reach a local server through shared memory.
        ca_certificate: A PEM file of the authority to trust.
        client_certificate: A PEM file that identifies this client.
        client_key: Its private key.
        authorization: The value of that header. Default: `ABN_AUTHORIZATION`.
    """

    timeout_seconds: float = 30.0
    retry_seconds: float = 20.0
    shared_memory: bool = True
    ca_certificate: Path | None = None
    client_certificate: Path | None = None
    client_key: Path | None = None
    authorization: str | None = field(default_factory=lambda: os.environ.get(AUTHORIZATION_VARIABLE), repr=False)

    def __post_init__(self) -> None:
        for path in (self.ca_certificate, self.client_certificate, self.client_key):
            if path and not Path(path).is_file():
                raise UsageError(f"{path} is not a file. Check the certificate's path.")
        if bool(self.client_certificate) != bool(self.client_key):
            raise UsageError("A client certificate and its key go together. Give both.")
        if not all(" " <= character <= "~" for character in self.headers.get("authorization", "")):
            raise UsageError(
                f"{AUTHORIZATION_VARIABLE} holds characters that a header cannot. Set it to one plain line."
            )

    def __getstate__(self) -> dict[str, Any]:
        """The secret never travels, as in a Ray job, whose store anyone on the cluster can read."""
        return vars(self) | {"authorization": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, authorization=os.environ.get(AUTHORIZATION_VARIABLE))

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": self.authorization.strip()} if self.authorization else {}

    def redacted(self, text: str) -> str:
        secret = (self.authorization or "").split()
        return text.replace(secret[-1], "***") if secret else text


@dataclass(frozen=True)
class Endpoint:
    scheme: str
    host: str
    port: int
    path: str = ""

    @classmethod
    def parse(cls, url: str, options: ConnectionOptions) -> Self:
        """Messages never quote the URL, which may hold a secret."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"grpc://{url.strip()}")
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
        except (ValueError, KeyError):
            parts = None
        if parts and ("@" in url or parts.query):
            raise UsageError(
                f"A server's URL cannot hold credentials. Put the header's value in {AUTHORIZATION_VARIABLE}."
            )
        if not parts or not parts.hostname or parts.scheme not in _DEFAULT_PORTS:
            raise UsageError("A server's URL is grpc://host:port or http://host:port; with TLS, grpcs:// or https://.")
        endpoint = cls(parts.scheme, parts.hostname, port, parts.path.rstrip("/"))
        if not endpoint.uses_tls and (options.ca_certificate or options.client_certificate):
            raise UsageError(f"Certificates were given, but {endpoint} has no TLS. Use {endpoint.scheme}s://.")
        if not endpoint.uses_tls and options.authorization and not is_loopback(endpoint.host):
            raise UsageError(
                f"{AUTHORIZATION_VARIABLE} would travel to {endpoint} in the clear. Use {endpoint.scheme}s://."
            )
        return endpoint

    @property
    def uses_tls(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def address(self) -> str:
        return host_and_port(self.host, self.port)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.path}"
