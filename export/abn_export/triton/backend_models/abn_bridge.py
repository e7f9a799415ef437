"""Between NumPy and the backend's tensors, through DLPack: its own bridge returns empty tensors under NumPy 2."""

import sys
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


def _report_unraisable(event: Any) -> None:
    # Triton 2.51 marks a consumed capsule with a name that NumPy does not know. It still frees the array.
    if "PyCapsule_GetPointer called with incorrect name" not in str(event.exc_value):
        sys.__unraisablehook__(event)


sys.unraisablehook = _report_unraisable


def arrays_of(request: Any) -> dict[str, np.ndarray]:
    return {tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()}


def answer(arrays: dict[str, np.ndarray]) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack(name, array) for name, array in arrays.items()])


def refusal(message: str) -> Any:
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG))


def refusal_if_not_finite(arrays: dict[str, np.ndarray]) -> Any:
    wrong = [name for name, array in arrays.items() if array.dtype.kind == "f" and not np.isfinite(array).all()]
    return refusal(f"{wrong[0]} holds NaN or infinite values") if wrong else None
