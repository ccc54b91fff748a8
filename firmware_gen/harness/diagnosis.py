"""Locates a mismatch: finds the first layer whose output on the device differs from the reference interpreter's."""

import zlib
from operator import itemgetter

from firmware_gen.harness.device import Device
from firmware_gen.harness.samples import Sample
from firmware_gen.project.firmware import Firmware
from firmware_gen.reference.interpreter import compute_activations


def find_first_differing_layer(firmware: Firmware, device: Device, sample: Sample) -> tuple[str | None, str]:
    """Run `sample` again with per-layer checksums, and compare them in execution order.

    Return (layer name, explanation for the user). The name is that of the first differing layer, or None if no such
    layer is found.
    """
    if not firmware.backend.supports_profiling:
        return None, "Only the native engine can identify the layer that differs"
    layers, graph = firmware.report.layers, firmware.model.graph
    input_values, _ = sample.load(firmware.model)
    expected_activations, tensors = compute_activations(graph, input_values), graph.list_tensors()
    checksums = device.read_layer_checksums(input_values.tobytes(), len(layers))
    layers = [layer | {"checksum": checksum} for layer, checksum in zip(layers, checksums, strict=True)]
    # The layers that have run since the last matching layer, and that cannot be checked because they have no checksum.
    unchecked_names: list[str] = []
    # The first layer in execution order only receives the input, so it is skipped.
    for layer in sorted(layers, key=itemgetter("order"))[1:]:
        # "traced_spans" lists the (start, end) byte ranges of the layer's output that its checksum covers.
        if not layer["traced_spans"]:
            unchecked_names.append(layer["name"])
            continue
        expected = expected_activations[tensors[layer["tensor"]]].tobytes()
        if layer["checksum"] != zlib.crc32(b"".join(expected[start:end] for start, end in layer["traced_spans"])):
            explanation = f"The first layer that differs is {layer['name']} ({layer['kernel']})"
            if unchecked_names:
                explanation += f", or {' or '.join(unchecked_names)} just before it, which cannot be checked"
            return layer["name"], explanation
        unchecked_names = []
    explanation = "No checked layer differed when the input was run again, so the fault may be intermittent"
    if unchecked_names:
        explanation += f". It may also be in {' or '.join(unchecked_names)}, which cannot be checked"
    return None, explanation
