"""ONNX Runtime, on the CPU or with CUDA."""

from pathlib import Path

import onnxruntime

from abn_core.errors import AbnError, first_line
from abn_core.stages import Arrays
from abn_core.support.hardware import usable_cores


def has_cuda_provider() -> bool:
    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


class OnnxEngine:
    def __init__(self, graph: Path, cuda: bool = False, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = threads or usable_cores()
        # Idle threads that spin would take the cores from the decoder and from the other stages.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if cuda:
            onnxruntime.preload_dlls()  # finds the CUDA libraries that torch's wheels installed
        providers = ["CUDAExecutionProvider"] * cuda + ["CPUExecutionProvider"]
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=providers)
        except Exception as error:  # its own error types share no narrower base
            raise AbnError(f"{graph} does not load: {first_line(error)} Export it again.") from None
        self.is_on_gpu = self._session.get_providers()[0] == "CUDAExecutionProvider"
        self._output_names = [output.name for output in self._session.get_outputs()]

    def __call__(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._output_names, self._session.run(None, inputs), strict=True))
