"""Traces one stage to an ONNX graph."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from abn_core.errors import ModelError, first_line
from abn_core.model.stage_modules import Stage
from abn_core.stages import Arrays, StageSpec, fingerprint_words

# Pinned, so that a newer onnx package never writes a graph that the Triton image's runtimes reject.
OPSET, IR_VERSION = 18, 8


@contextmanager
def _naming_unsupported(stage_name: str) -> Iterator[None]:
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"The {stage_name} cannot be exported: {first_line(error)}. Choose another model.") from None


def trace(stage: Stage, inputs: Arrays) -> onnx.ModelProto:
    """Uses the TorchScript tracer: it takes a fifth of torch.export's time here, and parity checks guard it."""
    spec, buffer = stage.spec, io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), _naming_unsupported(spec.name):
        torch.onnx.export(
            stage,
            tuple(torch.from_numpy(inputs[tensor.name]) for tensor in spec.inputs),
            buffer,  # type: ignore[arg-type]
            input_names=[tensor.name for tensor in spec.inputs],
            output_names=[tensor.name for tensor in spec.outputs],
            dynamic_axes={tensor.name: {0: "batch"} for tensor in (*spec.inputs, *spec.outputs)},
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def spell_out_attention(stage: Stage) -> None:
    """The tracer gives fused attention an fp32 mask whatever the model's precision, and runtimes refuse the mix."""
    for module in stage.modules():
        if choose := getattr(module, "set_attn_implementation", None):
            choose("eager")


def folded(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """Does once what ONNX Runtime would do at every start. Its basic level keeps to standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(scratch), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return onnx.load(scratch)


def save(model: onnx.ModelProto, spec: StageSpec, fingerprint: str, path: Path) -> None:
    """Adds the fingerprint output and the declared shapes, which Triton checks against the config."""
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(fingerprint_words(fingerprint)[None], "abn/words"))
    graph.initializer.append(numpy_helper.from_array(np.array([2], np.int64), "abn/two"))
    graph.initializer.append(numpy_helper.from_array(np.array([0], np.int64), "abn/first"))
    graph.node.extend(
        [
            helper.make_node("Shape", [spec.outputs[0].name], ["abn/shape"]),
            helper.make_node("Gather", ["abn/shape", "abn/first"], ["abn/batch"]),
            helper.make_node("Concat", ["abn/batch", "abn/two"], ["abn/size"], axis=0),
            helper.make_node("Expand", ["abn/words", "abn/size"], [spec.fingerprint.name]),
        ]
    )
    del graph.output[:]
    for tensor in spec.graph_outputs:
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        graph.output.append(helper.make_tensor_value_info(tensor.name, dtype, ["batch", *tensor.shape]))
    model.ir_version = IR_VERSION
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
