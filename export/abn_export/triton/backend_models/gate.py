"""Passes a request's tensors on if they are finite."""

from typing import Any

from abn_bridge import answer, arrays_of, refusal_if_not_finite


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [
            refusal_if_not_finite(arrays) or answer({f"checked_{name}": array.copy() for name, array in arrays.items()})
            for arrays in map(arrays_of, requests)
        ]
