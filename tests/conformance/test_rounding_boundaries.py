"""The reference interpreter and the compiler derive the same quantized multipliers as TFLite Micro (TFLM).

`run_graph` is the NumPy reference interpreter, and `HostEngine` runs the compiler's C output on the host.
"""

from collections import Counter
from importlib.metadata import version

import numpy as np
import pytest

from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.model.model import Model
from firmware_gen.reference.interpreter import run_graph
from tests.support.oracle import run_tflm_reference
from tests.support.paths import DOCS_DIRECTORY, SHARED_DIRECTORY, requires_shared_data
from tests.support.rounding_boundaries import OPERATOR_FAMILIES, build_boundary_model

PAIRS_PER_CASE = 32


@pytest.mark.parametrize("family", OPERATOR_FAMILIES)
def test_scales_on_rounding_boundaries_are_bit_exact(family):
    model, values, case_names = build_boundary_model(family, PAIRS_PER_CASE)
    expected_outputs = model.split_outputs(run_tflm_reference(model, [values])[0])

    def count_mismatches_by_case(output_bytes):
        cases = zip(case_names, expected_outputs, model.split_outputs(output_bytes), strict=True)
        return dict(Counter(name for name, expected, actual in cases if not np.array_equal(expected, actual)))

    assert count_mismatches_by_case(run_graph(model.graph, values)) == {}
    assert count_mismatches_by_case(HostEngine(model).run(values)) == {}
    # Adjacent outputs form a pair, whose two scales should lie on opposite sides of a rounding boundary. TFLM must then
    # give different values for the two outputs of every pair.
    assert not any(map(np.array_equal, expected_outputs[::2], expected_outputs[1::2], strict=True))


@requires_shared_data
def test_converted_model_whose_scale_product_needs_double_precision_is_bit_exact():
    path = SHARED_DIRECTORY / "models/converted/scale_product.tflite"
    model = Model.load(path)
    values = np.fromfile(path.with_suffix(".bin"), model.input.dtype).reshape(model.input.shape)
    (expected,) = run_tflm_reference(model, [values])
    assert run_graph(model.graph, values) == expected
    assert HostEngine(model).run(values) == expected


def test_architecture_documentation_states_the_installed_tflm_version():
    pytest.importorskip("tflite_micro")
    assert version("tflite-micro") in (DOCS_DIRECTORY / "architecture.md").read_text()
