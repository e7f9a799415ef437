"""Passes a request's tensors on if they are finite."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


def _answer(request: Any) -> Any:
    arrays = {tensor.name(): np.from_dlpack(tensor).copy() for tensor in request.inputs()}
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            error = pb_utils.TritonError(f"{name} holds NaN or infinite values", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse([], error=error)
    return pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack(f"checked_{name}", arrays[name]) for name in arrays])


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [_answer(request) for request in requests]
