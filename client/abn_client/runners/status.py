"""What a server has loaded, and how long requests wait in it."""

import re
from dataclasses import dataclass
from typing import Any

from abn_client.runners.endpoint import ConnectionOptions, Endpoint
from abn_client.runners.triton import fetch_assets, single_use
from abn_core.support.console import printable

_NAME = re.compile(r"(?P<name>abn_\w+?)(?:_(?P<fingerprint>[0-9a-f]{16}))?")


@dataclass(frozen=True)
class ModelStatus:
    """Totals since the server started."""

    name: str
    version: str
    fingerprint: str
    requests: int
    failed_requests: int
    batches: int
    request_seconds: float
    queue_seconds: float
    compute_seconds: float  # of batches, so a merged one counts once


@dataclass(frozen=True)
class ServerStatus:
    url: str
    triton_version: str
    fingerprint: str
    precision: str
    models: list[ModelStatus]


def _model_status(entry: dict[str, Any], name: str, fingerprint: str) -> ModelStatus:
    def total(kind: str, key: str) -> int:  # gRPC leaves out zeros, and writes large numbers as text
        return int(entry["inference_stats"].get(kind, {}).get(key, 0))

    phases = ("compute_input", "compute_infer", "compute_output")
    return ModelStatus(
        name=name,
        fingerprint=fingerprint,
        version=entry["version"],
        requests=total("success", "count"),
        failed_requests=total("fail", "count"),
        batches=int(entry.get("execution_count", 0)),
        request_seconds=total("success", "ns") / 1e9,
        queue_seconds=total("queue", "ns") / 1e9,
        compute_seconds=sum(int(each[phase].get("ns", 0)) for each in entry.get("batch_stats", []) for phase in phases)
        / 1e9,
    )


def server_status(url: str, options: ConnectionOptions | None = None) -> ServerStatus:
    options = options or ConnectionOptions()
    endpoint = Endpoint.parse(url, options)
    with single_use(endpoint, options) as connection:
        manifest, _ = fetch_assets(connection, endpoint)
        version = connection.control("get_server_metadata")["version"]
        entries = connection.control("get_inference_statistics")["model_stats"]
    ours = [(found, entry) for entry in entries if (found := _NAME.fullmatch(entry["name"]))]
    # Beside names with a fingerprint, the plain ones only pass requests on.
    ours = [(found, entry) for found, entry in ours if found["fingerprint"]] or ours
    models = [
        _model_status(entry, found["name"], found["fingerprint"] or manifest.fingerprint) for found, entry in ours
    ]
    models.sort(key=lambda each: (each.fingerprint != manifest.fingerprint, each.fingerprint, each.name))
    return ServerStatus(str(endpoint), version, manifest.fingerprint, manifest.precision, models)


def status_table(status: ServerStatus) -> str:
    lines = [f"{status.url}: Triton {status.triton_version}, model {status.fingerprint} ({status.precision})"]
    lines += [
        f"{'name':<20}{'version':>8}{'requests':>10}{'failed':>8}{'batches':>9}{'queue ms':>10}{'request ms':>12}"
    ]
    for each in status.models:
        queue_ms, request_ms = (
            1000 * seconds / max(1, each.requests) for seconds in (each.queue_seconds, each.request_seconds)
        )
        counts = f"{each.version:>8}{each.requests:>10}{each.failed_requests:>8}{each.batches:>9}"
        note = "" if each.fingerprint == status.fingerprint else f"  {each.fingerprint}, not active"
        lines += [f"{each.name:<20}{counts}{queue_ms:>10.1f}{request_ms:>12.1f}{note}"]
    return "\n".join(map(printable, lines))
