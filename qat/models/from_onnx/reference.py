"""Runs an ONNX file in ONNX Runtime, and returns its intermediate values."""

import re
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper

from firmware_gen.utils.arrays import Array
from qat.models.from_onnx.source import ImageInput
from qat.models.probing import FATAL_LOG_LEVEL

# ONNX Runtime rejects IR versions that it does not know, so a file's version is capped at this value. Later IR
# versions only add data types that the importer does not support.
MAX_IR_VERSION = 10


class OnnxRuntimeError(Exception):
    """ONNX Runtime cannot load or run the file."""

    def __init__(self, error: Exception) -> None:
        # Remove the status code, and any location in ONNX Runtime's own source.
        message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
        super().__init__(re.sub(r"\S+\.(cc|h):\d+ .*\) ", "", " ".join(message.split())).rstrip("."))


class ReferenceSession:
    """An ONNX Runtime session that accepts any input size, and outputs the intermediate values `value_names`.

    Graph optimization is disabled, because it can remove those values.
    """

    def __init__(self, model: onnx.ModelProto, image_input: ImageInput, value_names: Iterable[str]) -> None:
        import onnxruntime  # Slow to import, and most commands read no ONNX file.

        self.image_input, self.value_names = image_input, sorted(value_names)
        instrumented = onnx.ModelProto()
        instrumented.CopyFrom(model)
        instrumented.ir_version = min(model.ir_version, MAX_IR_VERSION)
        del instrumented.graph.value_info[:], instrumented.graph.output[:]
        instrumented.graph.output.extend(map(helper.make_empty_tensor_value_info, self.value_names))
        value_info = next(value for value in instrumented.graph.input if value.name == image_input.name)
        value_info.type.tensor_type.ClearField("shape")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, FATAL_LOG_LEVEL
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self.session = onnxruntime.InferenceSession(
                instrumented.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
            raise OnnxRuntimeError(error) from error

    def compute_values(self, image: Array, batch_size: int) -> dict[str, Array]:
        """Return the values for a batch of `batch_size` copies of `image`."""
        dtype = helper.tensor_dtype_to_np_dtype(self.image_input.element_type)
        batch = np.repeat(image[None], batch_size, axis=0).astype(dtype)
        try:
            return dict(zip(self.value_names, self.session.run(None, {self.image_input.name: batch}), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
            raise OnnxRuntimeError(error) from error
