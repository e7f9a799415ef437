"""OpenVINO on the CPU, with the pretrained vision networks' products in bf16 where the processor has it."""

import importlib.util
import io
import os
import tempfile
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from abn_core.engines import Engine, StageRun
from abn_core.engines.parity import check_parity
from abn_core.errors import AbnError
from abn_core.formats.repository import Repository
from abn_core.stages import PRETRAINED_STAGES, Arrays, StageSpec
from abn_core.support.atomic import write_bytes
from abn_core.support.cache_folder import cache_directory, cache_entry
from abn_core.support.console import log
from abn_core.support.digests import digest, file_digest
from abn_core.support.hardware import has_bf16, processor_flags

_CACHE_BYTES = 4 << 30
_BLOB_FILE = "model.blob"
_CHECKED_BATCH = 2


def _openvino() -> ModuleType:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or the mere import reports to Intel
    return importlib.import_module("openvino")


def _as_stage(compiled: Any, spec: StageSpec) -> StageRun:
    local = threading.local()

    def run(inputs: Arrays) -> Arrays:
        if not hasattr(local, "request"):
            local.request = compiled.create_infer_request()
        outputs = local.request.infer(inputs, share_inputs=True)
        return {tensor.name: outputs[tensor.name] for tensor in spec.graph_outputs}

    return run


class OpenVinoEngine(Engine):
    title, devices = "OpenVINO", ("cpu",)

    def __init__(self, repository: Repository, on_gpu: bool = False, workers: int = 1, threads: int = 0) -> None:
        super().__init__(repository, on_gpu, workers, threads)
        self._core, self._blobs = _openvino().Core(), list[Any]()

    @classmethod
    def is_worth_choosing(cls) -> bool:
        return has_bf16()  # in fp32 it is no faster than ONNX Runtime, which needs no conversion

    @classmethod
    def why_unusable(cls, repository: Repository, on_gpu: bool) -> str | None:
        if importlib.util.find_spec("openvino") is None:
            return "it is not installed"
        return "it does not read int8 graphs" if repository.manifest.precision == "int8" else None

    @property
    def _threading(self) -> dict[str, Any]:
        # Pinned threads could not make way for a decoder, or for another process of ours.
        return {
            "NUM_STREAMS": self.workers,
            "INFERENCE_NUM_THREADS": self.workers * self.threads,
            "ENABLE_CPU_PINNING": False,
        }

    def _compiled_in_bf16(self, model: Any, scratch: Path) -> Any:
        """Only products run in bf16: sums along the residual stream, and optical flow, would not survive it."""
        for node in model.get_ops():
            if node.get_type_name() != "Constant":
                node.get_rt_info()["precise_0"] = ""
        # Those marks take effect only when read from a file. Weights in fp16 halve the time and memory to load.
        _openvino().save_model(model, scratch / "marked.xml", compress_to_fp16=True)
        return self._core.compile_model(
            scratch / "marked.xml", "CPU", self._threading | {"INFERENCE_PRECISION_HINT": "bf16"}
        )

    def _compiled(self, spec: StageSpec, scratch: Path) -> Any:
        graph = self.repository.graph(spec.name)
        exact = self._core.compile_model(graph, "CPU", self._threading | {"INFERENCE_PRECISION_HINT": "f32"})
        if not (has_bf16() and spec.name in PRETRAINED_STAGES and spec.inputs[0].dtype == "uint8"):
            return exact
        from abn_core.engines.sample_inputs import sample_inputs

        inputs = sample_inputs(spec, _CHECKED_BATCH, {})
        expected = _as_stage(exact, spec)(inputs)
        del expected[spec.fingerprint.name]
        reduced = self._compiled_in_bf16(self._core.read_model(graph), scratch)
        try:
            log.info("%s", check_parity(f"{spec.name} in OpenVINO", expected, _as_stage(reduced, spec)(inputs), "bf16"))
        except AbnError:
            log.warning("The %s is out of tolerance in bf16, so it runs in fp32.", spec.name)
            return exact
        return reduced

    def _prepare(self, spec: StageSpec, home: Path) -> None:
        content = io.BytesIO()
        with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            try:
                self._compiled(spec, Path(scratch)).export_model(content)
            except RuntimeError as error:
                cause = str(error).strip().rpartition("\n")[2][:300]
                raise AbnError(
                    f"OpenVINO cannot load {self.repository.graph(spec.name)} ({cause}). Use --runner onnx."
                ) from None
        write_bytes(home / _BLOB_FILE, content.getvalue())

    def _load(self, spec: StageSpec) -> StageRun:
        """Compiling takes seconds, so the result is kept in the cache."""
        openvino, status = _openvino(), self.repository.graph(spec.name).stat()
        machine = (openvino.get_version(), *sorted(processor_flags()), file_digest(Path(__file__)))
        key = digest(self.repository.manifest.fingerprint, f"{status.st_size} {status.st_mtime_ns}", *machine)
        home = cache_directory() / "openvino" / f"{spec.name}-{key}"
        with cache_entry(home, key, _CACHE_BYTES) as is_ready:
            if not is_ready:
                self._prepare(spec, home)
            blob = openvino.Tensor(np.memmap(home / _BLOB_FILE, np.uint8, "c"), shared_memory=True)
        compiled = self._core.import_model(blob, "CPU", self._threading)
        self._blobs.append(blob)  # the compiled model reads its weights from there
        return _as_stage(compiled, spec)
