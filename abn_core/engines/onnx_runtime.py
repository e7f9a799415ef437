"""ONNX Runtime, on the CPU or with CUDA."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from abn_core.engines import Engine, StageRun
from abn_core.errors import AbnError, first_line
from abn_core.formats.repository import Repository
from abn_core.stages import Arrays, StageSpec
from abn_core.support.hardware import release_freed_memory

_CUDA = "CUDAExecutionProvider"


class OnnxEngine(Engine):
    title, devices = "ONNX Runtime", ("gpu", "cpu")

    @classmethod
    def why_unusable(cls, repository: Repository, on_gpu: bool) -> str | None:
        if not on_gpu:
            return None
        if _CUDA not in onnxruntime.get_available_providers():
            return "this build has no CUDA"
        sizes = repository.manifest.graph_bytes
        try:
            cls(repository, on_gpu).stage(min(sizes, key=sizes.__getitem__))
        except AbnError as error:
            return str(error)
        return None

    def _open(self, graph: Path) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, self.threads
        # Idle threads that spin would take the cores from the decoder and from the other stages.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Weights are repacked as they load, and an arena would keep the room that the first copies took.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        providers: list[Any] = ["CPUExecutionProvider"]
        try:
            if self.on_gpu:
                with redirect_stdout(sys.stderr):  # it prints, and standard output is for results
                    onnxruntime.preload_dlls()  # finds the CUDA libraries that torch's wheels installed
                providers.insert(0, (_CUDA, {"use_tf32": 0}))  # TF32 would round what the graphs keep in fp32
            # Its fallback would print a banner on standard output, and go on without the GPU.
            session = onnxruntime.InferenceSession(graph, options, providers=providers, enable_fallback=False)
        except Exception as error:  # its own error types share no narrower base
            remedy = "" if self.on_gpu else " Export it again."
            raise AbnError(f"{graph} does not load: {first_line(error)}{remedy}") from None
        if self.on_gpu and session.get_providers()[0] != _CUDA:
            raise AbnError("its CUDA libraries do not load")
        release_freed_memory()
        return session

    def _load(self, spec: StageSpec) -> StageRun:
        session, device = self._open(self.repository.graph(spec.name)), "cuda" if self.on_gpu else "cpu"
        names = [tensor.name for tensor in spec.graph_outputs]

        def run(inputs: dict[str, Any]) -> dict[str, Any]:
            binding = session.io_binding()
            for name, value in inputs.items():
                if isinstance(value, np.ndarray):
                    binding.bind_cpu_input(name, value)
                else:
                    binding.bind_ortvalue_input(name, value)
            for name in names:
                binding.bind_output(name, device)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return dict(zip(names, binding.get_outputs(), strict=True))

        return run

    def to_host(self, tensors: dict[str, Any]) -> Arrays:
        return {name: np.array(value.numpy()) for name, value in tensors.items()}
