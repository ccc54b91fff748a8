"""Compares an imported network with ONNX Runtime, node by node.

After each comparison, the imported network continues from ONNX Runtime's value. Rounding errors therefore do not
accumulate, the tolerance can be tight at any depth, and the first node that differs is the cause of the mismatch.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError
from qat.models.from_onnx.graph import describe_node, find_logits, get_attributes
from qat.models.from_onnx.module import OnnxNetwork
from qat.models.from_onnx.operations import NodeError
from qat.models.from_onnx.reference import OnnxRuntimeError, ReferenceSession
from qat.models.from_onnx.source import ImageInput

# The comparison runs on synthetic probe images, one for each common input range: standardized, 0 to 1, and 0 to 255.
PROBE_RANGES = ((-2.5, 2.5), (0, 1), (0, 255))
# Each pair is (tolerance relative to a node's expected output, tolerance relative to its inputs). The second is needed
# because cancellation can make the output much smaller than the rounding error of the inputs.
FLOAT32_TOLERANCES, FLOAT16_TOLERANCES = (1e-3, 2e-6), (1e-2, 2e-3)
# A probe image in the wrong range can cause huge activations. Values above this magnitude are not compared, because a
# sum of their squares may overflow.
MAX_COMPARED_MAGNITUDE = 1e15


@dataclass(frozen=True)
class Verification:
    """The properties of an ONNX file that `verify_import` determines by running it."""

    # The batch size at which the file's graph runs: its fixed batch size, or 1 or 2 if the batch axis is dynamic.
    export_batch_size: int
    # The number of logits for each image.
    output_count: int
    # The input shape of each MaxPool and AveragePool that has one output position, by the node's description.
    global_pool_inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)


class InputShapeError(InputError):
    """Neither ONNX Runtime nor the imported network runs on an input of this shape."""


class _MismatchError(Exception):
    """A value of the imported network differs from that of ONNX Runtime."""


def import_network(model: onnx.ModelProto, image_input: ImageInput, export_batch_size: int) -> OnnxNetwork:
    return OnnxNetwork(model, image_input.name, find_logits(model.graph)[0], export_batch_size)


def verify_import(model: onnx.ModelProto, image_input: ImageInput, input_spec: InputSpec, path: str) -> Verification:
    """Raise InputError unless the imported network computes what the file does, on one image and on a batch."""
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            return _compare_with_runtime(model, image_input, _make_probe_images(image_input, input_spec), path)
    except NodeError as error:
        hint = _get_batch_size_hint(image_input)
        raise InputError(f"{path}: {error}.{hint if type(error.__cause__) is RuntimeError else ''}") from error
    except OnnxRuntimeError as error:
        raise InputError(f"ONNX Runtime cannot run {path}, so its import cannot be checked: {error}.") from error
    except _MismatchError as error:
        hint = _get_batch_size_hint(image_input)
        raise InputError(f"{path} would be imported as a different function: {error}.{hint}") from error


def _get_batch_size_hint(image_input: ImageInput) -> str:
    batch_size = image_input.batch_size or 1
    return f" The file has a fixed batch size of {batch_size}: export it with 1." if batch_size > 1 else ""


def _make_probe_images(image_input: ImageInput, input_spec: InputSpec) -> Array:
    """Return noise images. Each image and channel has its own mean, so that pooling cannot hide a permutation."""
    generator, count = np.random.default_rng(0), len(PROBE_RANGES)
    unit_images = 0.7 * generator.random((count, *input_spec.shape)) + 0.3 * generator.random(
        (count, 1, 1, input_spec.channels)
    )
    images = np.float32(
        [low + (high - low) * image for (low, high), image in zip(PROBE_RANGES, unit_images, strict=True)]
    )
    return np.ascontiguousarray(np.moveaxis(images, 3, 1) if image_input.channels_first else images)


def _compare_with_runtime(model: onnx.ModelProto, image_input: ImageInput, images: Array, path: str) -> Verification:
    batch_size = image_input.batch_size or 1
    network = import_network(model, image_input, batch_size).eval()
    output_name, (logits_name, activation) = model.graph.output[0].name, find_logits(model.graph)
    node_outputs = {name for node in model.graph.node for name in node.output}
    operation_outputs = {name for operation in network.steps for name in operation.outputs if name}
    session = ReferenceSession(model, image_input, (operation_outputs & node_outputs) | {logits_name, output_name})
    try:
        if image_input.batch_size is None and (batch_size := _find_dynamic_batch_size(session, images[0])) > 1:
            network = import_network(model, image_input, batch_size).eval()
        references = [session.compute_values(image, batch_size) for image in images]
    except OnnxRuntimeError:
        try:
            network(torch.from_numpy(images[:1]))
        except NodeError as error:
            raise InputShapeError(f"{path} does not run on an input of {[1, *images.shape[1:]]}: {error}.") from error
        raise
    # An image in a range that the network was not trained on can overflow float16.
    indices = [index for index, reference in enumerate(references) if np.isfinite(reference[logits_name]).all()]
    if not indices:
        raise InputError(f"{path} returns NaN or infinite outputs in ONNX Runtime. Check its weights.")
    tolerances = FLOAT16_TOLERANCES if _uses_float16(model, image_input) else FLOAT32_TOLERANCES
    # Compare on one image and on a batch of at least two, because the two cases use different code paths.
    for batch in (indices[:1], indices if len(indices) > 1 else indices * 2):
        batch_references = [references[index] for index in batch]
        logits = _compare_operations(network, torch.from_numpy(images[batch]), batch_references, batch_size, tolerances)
    for image_logits, reference in zip(logits, batch_references, strict=True):
        outputs = _to_tensor(reference[output_name]).flatten().chunk(batch_size)[0]
        if _describe_difference(outputs, _apply_final_activation(image_logits, activation), [image_logits], tolerances):
            source = f"its final {describe_node(activation)}" if activation else f"its output {output_name!r}"
            raise _MismatchError(f"{source} does not return one score for each class of each image")
    return Verification(batch_size, logits.shape[1], _find_global_pools(network, torch.from_numpy(images[:1])))


def _find_global_pools(network: OnnxNetwork, image: Tensor) -> dict[str, tuple[int, ...]]:
    values: dict[str, Any] = {}
    return {
        operation.description: values[operation.inputs[0]].shape
        for operation in network.run_operations(image, values)
        if operation.op_type in ("AveragePool", "MaxPool") and values[operation.outputs[0]].shape[2:] == (1, 1)
    }


def _find_dynamic_batch_size(session: ReferenceSession, image: Array) -> int:
    """Return 2 if the file runs on two images but not on one, and otherwise 1.

    For example, a Squeeze without axes also removes a batch axis of size 1, which can make the next node fail.
    """
    for batch_size in (1, 2):
        with suppress(OnnxRuntimeError):
            session.compute_values(image, batch_size)
            return batch_size
    return 1


def _uses_float16(model: onnx.ModelProto, image_input: ImageInput) -> bool:
    cast_types = [get_attributes(node).get("to") for node in model.graph.node if node.op_type == "Cast"]
    return onnx.TensorProto.FLOAT16 in (image_input.element_type, *cast_types)


def _compare_operations(
    network: OnnxNetwork,
    images: Tensor,
    references: list[dict[str, Array]],
    export_batch_size: int,
    tolerances: tuple[float, float],
) -> Tensor:
    """Raise _MismatchError at the first node that differs from `references`, and otherwise return the logits."""
    values: dict[str, Any] = {}

    def split_by_image(name: str) -> list[Tensor]:
        return list(values[name]) if len(images) > 1 else [values[name]]

    for operation in network.run_operations(images, values):
        inputs = [split_by_image(name) for name in operation.inputs if isinstance(values[name], Tensor)]
        for name in operation.outputs:
            if not (isinstance(values.get(name), Tensor) and name in references[0]):
                continue
            checked_values = []
            for index, (actual, reference) in enumerate(zip(split_by_image(name), references, strict=True)):
                expected = _select_first_image(_to_tensor(reference[name]), actual, export_batch_size)
                image_inputs = [tensors[index] for tensors in inputs]
                if difference := _describe_difference(expected, actual, image_inputs, tolerances):
                    raise _MismatchError(
                        f"its {operation.description} is the first node that differs from ONNX Runtime. "
                        f"At batch size {len(images)}, {difference}"
                    )
                checked_values.append(expected)
            values[name] = torch.stack(checked_values) if len(images) > 1 else checked_values[0]
    if not isinstance(logits := values[network.logits], Tensor):
        raise NodeError("its output does not depend on the image")
    return logits.reshape(len(images), -1)


def _to_tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.asarray(array, np.float32))


def _select_first_image(batch: Tensor, actual: Tensor, batch_size: int) -> Tensor:
    """Return one image's part of `batch`, which ONNX Runtime computed for `batch_size` copies of that image.

    `actual` is the imported network's value for one image. It determines which axis is the batch axis.
    """
    if batch_size == 1 or batch.ndim != actual.ndim:
        return batch
    for axis, size in enumerate(actual.shape):
        if batch.shape[axis] == size * batch_size:
            # On an axis that merges the batch with another one, the batch may be the outer or the inner index.
            outer = batch.narrow(axis, 0, size)
            inner = torch.unflatten(batch, axis, (size, batch_size)).select(axis + 1, 0)
            if outer.shape == actual.shape:
                return min((outer, inner), key=lambda part: float((part - actual).abs().max()))
    return batch


def _describe_difference(
    expected: Tensor, actual: Tensor, inputs: list[Tensor], tolerances: tuple[float, float]
) -> str | None:
    """Describe how `actual` differs from `expected`, or return None if it is within `tolerances`."""
    if expected.shape != actual.shape:
        return f"its output shape is {list(actual.shape)} instead of {list(expected.shape)}"
    magnitude, error, *input_magnitudes = (
        float(x.abs().max()) if x.numel() else 0.0 for x in (expected, expected - actual, *inputs)
    )
    if not all(value <= MAX_COMPARED_MAGNITUDE for value in (magnitude, *input_magnitudes)):
        return None
    input_magnitude = max([1.0, *input_magnitudes])
    if error <= tolerances[0] * magnitude + tolerances[1] * input_magnitude:
        return None
    return f"its output differs by up to {error:.3g}, on values of up to {magnitude:.3g}"


def _apply_final_activation(logits: Tensor, activation: onnx.NodeProto | None) -> Tensor:
    if activation is None:
        return logits
    if activation.op_type == "Sigmoid":
        return logits.sigmoid()
    return logits.softmax(0) if activation.op_type == "Softmax" else logits.log_softmax(0)
