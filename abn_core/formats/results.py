"""The ActivityNet results format, which `predict` and `infer` both write."""

import json
from collections.abc import Mapping
from typing import Any

from abn_core.config import FORMAT_VERSION

RESULTS_SIGNATURE = "abn-serve results"


def result_entry(start_seconds: float, end_seconds: float, score: float, label: str | None) -> dict[str, Any]:
    segment = [round(float(start_seconds), 3), round(float(end_seconds), 3)]
    return {"segment": segment, "score": float(f"{score:.6g}"), "label": label or None}


def results_json(results: Mapping[str, list[dict[str, Any]]], external_data: dict[str, Any] | None = None) -> str:
    version = f"{RESULTS_SIGNATURE} {FORMAT_VERSION}"
    return json.dumps({"version": version, "external_data": external_data or {}, "results": results}) + "\n"
