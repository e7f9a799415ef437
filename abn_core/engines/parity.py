"""Compares an engine's answers with those of a more exact one."""

import numpy as np

from abn_core.errors import AbnError
from abn_core.stages import Arrays

# Relative L2 error of each item. An error of 0.02 is a cosine of 0.9998, and 0.04 one of 0.9992.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 4e-2}


def _relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    expected, actual = (each.reshape(len(each), -1).astype(np.float64) for each in (expected, actual))
    return float(np.max(np.linalg.norm(actual - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1e-6)))


def _detection_error(expected: Arrays, actual: Arrays) -> float:
    """Near-ties may swap candidates, so each is matched to its nearest, and the likely people count most."""
    wanted, found = (np.concatenate([each["boxes"], each["box_scores"][..., None]], -1) for each in (expected, actual))
    nearest = np.abs(wanted[:, :, None] - found[:, None]).max(axis=-1).min(axis=-1)
    return float(np.average(nearest, weights=expected["box_scores"] + 1e-6))


def output_errors(expected: Arrays, actual: Arrays) -> dict[str, float]:
    if any(actual[name].shape != array.shape for name, array in expected.items()):
        return {"shape": np.inf}
    if "boxes" in expected:
        return {"boxes": _detection_error(expected, actual)}
    return {name: _relative_error(array, actual[name]) for name, array in expected.items()}


def check_parity(subject: str, expected: Arrays, actual: Arrays, precision: str) -> str:
    """Returns a line that reports the errors, or raises when one is out of tolerance."""
    errors, tolerance = output_errors(expected, actual), TOLERANCES[precision]
    report = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    if not all(error <= tolerance for error in errors.values()):
        remedy = (
            "Report it with the checkpoint's config." if precision == "fp32" else "Export it with --precision fp32."
        )
        raise AbnError(f"{subject} is out of tolerance in {precision} ({report}; allowed {tolerance:g}). {remedy}")
    return f"{subject} ({precision}): error {report}; allowed {tolerance:g}"
