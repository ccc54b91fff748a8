"""Runs the float ONNX model with ONNX Runtime, as the baseline for the integer model's accuracy and latency."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import Shape
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError

LOG_SEVERITY_ERROR = 3
# The axis permutations that are tried for a 4-D input: identity, NHWC to NCHW, and NCHW to NHWC.
IMAGE_PERMUTATIONS = ((0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 3, 1))


class FloatModel:
    """The ONNX model in `path`. It takes the dequantized input of the integer `model`, as either NCHW or NHWC."""

    def __init__(self, path: Path, model: Model) -> None:
        self.session, self.input_tensor, self.postprocessor = _create_session(path), model.input, model.postprocessor
        self.onnx_input, *extra_inputs = self.session.get_inputs()
        if extra_inputs or model.graph.other_inputs or self.onnx_input.type != "tensor(float)":
            raise InputError(
                f"{path} cannot be compared with the .tflite model: each must have exactly one input, "
                "and the ONNX input must be float32."
            )
        self.permutation = self._find_permutation(path)
        self._validate_output(path)

    def compute_scores(self, input_values: Array) -> Array:
        """Return the flattened first output for `input_values`, which is an input tensor of the integer model."""
        real_values = input_values.astype(np.float32)
        if self.input_tensor.is_quantized:
            real_values = (real_values - self.input_tensor.zero_point) * self.input_tensor.scale
        outputs = self.session.run(None, {self.onnx_input.name: real_values.transpose(self.permutation)})
        return np.asarray(outputs[0]).ravel()

    def predict_class(self, input_values: Array) -> int:
        scores = self.compute_scores(input_values)
        return int(scores[0] >= self.postprocessor.binary_threshold if scores.size == 1 else scores.argmax())

    def measure_latency_ms(self, input_values: Array, repeat_count: int = 15) -> float:
        """Return the median inference time on one thread of the host."""
        timestamps = [time.perf_counter()]
        for _ in range(repeat_count):
            self.compute_scores(input_values)
            timestamps.append(time.perf_counter())
        return float(np.median(np.diff(timestamps)) * 1000)

    def _find_permutation(self, path: Path) -> tuple[int, ...]:
        """Return the axis order that converts the integer model's input shape to the ONNX input shape."""
        shape = self.input_tensor.shape
        for axes in IMAGE_PERMUTATIONS if len(shape) == 4 else (tuple(range(len(shape))),):
            if _matches_shape(self.onnx_input.shape, tuple(shape[axis] for axis in axes)):
                return axes
        raise InputError(
            f"{path} has the input shape {self.onnx_input.shape}, which does not match the model's {list(shape)}."
        )

    def _validate_output(self, path: Path) -> None:
        tensor, postprocessor = self.input_tensor, self.postprocessor
        try:
            score_count = self.compute_scores(np.zeros(tensor.shape, tensor.dtype)).size
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise InputError(f"{path} cannot run on the model's input, {list(tensor.shape)}: {error}") from error
        valid_counts = postprocessor.class_count, postprocessor.score_tensor.size
        if score_count not in valid_counts or (score_count == 1 and postprocessor.outputs_class_index):
            expected_count = postprocessor.class_count or postprocessor.score_tensor.size
            unit = "classes" if postprocessor.is_classifier else "output values"
            raise InputError(f"{path} outputs {score_count:,} scores, but the model has {expected_count:,} {unit}.")


def copy_with_embedded_weights(source_path: Path, destination_path: Path) -> None:
    """Copy an ONNX model to a self-contained file. PyTorch's exporter stores the weights in a separate file."""
    _create_session(source_path, destination_path)


def _create_session(path: Path, save_path: Path | None = None) -> Any:
    """Return a single-threaded inference session. With `save_path`, also save the unoptimized model there."""
    import onnxruntime  # Imported here because it is slow to import, and only a float model needs it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, LOG_SEVERITY_ERROR
    if save_path:
        options.optimized_model_filepath = str(save_path)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # With these two options, ONNX Runtime writes weights above a size threshold to the named file, and embeds the
        # others. Without them, external weights stay external. A threshold of 1 GiB embeds every weight.
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "unused")
        options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", str(2**30))
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise InputError(f"{path} cannot be loaded: {error}") from error


def _matches_shape(onnx_shape: list[int | str | None], shape: Shape) -> bool:
    """Return whether the shapes agree. A dynamic ONNX dimension, which is a name or None, matches any size."""
    return len(onnx_shape) == len(shape) and all(
        onnx_size == size for onnx_size, size in zip(onnx_shape, shape, strict=True) if isinstance(onnx_size, int)
    )
