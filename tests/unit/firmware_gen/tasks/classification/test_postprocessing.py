"""Tests the predicted class, its probability and the out-of-distribution flag.

The C API is checked against the Python implementation, and the Python implementation against floating-point formulas.
"""

from statistics import median_low

import numpy as np
import pytest
from scipy.special import expit, softmax

from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.model.model import Model
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.tasks.classification.postprocessing import PROBABILITY_ONE
from firmware_gen.tasks.classification.thresholds import ClassThresholds
from firmware_gen.tflite.graph import Graph, Operator, Tensor, make_activation, make_int32_constant
from firmware_gen.tflite.metadata import ModelMetadata, write_metadata
from firmware_gen.tflite.writer import write_tflite

SCALE, ZERO_POINT = 0.07, 11


def build_head_model(score_count, final_operator, has_float_output, temperature):
    """Return a model whose input holds `score_count` logits followed by the in-distribution score."""
    source, operators = make_activation("source", (1, score_count + 1), SCALE, ZERO_POINT), []

    def add_operator(kind, inputs, output, **options):
        operators.append(Operator(kind, inputs, [output], options))
        return output

    def add_slice(name, start, size):
        bounds = [make_int32_constant(f"{name}/begin", (0, start)), make_int32_constant(f"{name}/size", (1, size))]
        return add_operator("SLICE", [source, *bounds], source.derive_activation(name, (1, size)))

    scores = add_slice("logits", 0, score_count)
    if final_operator:
        options = {"beta": 1.0} if final_operator == "SOFTMAX" else {}
        probabilities = make_activation("probabilities", scores.shape, 1 / 256, -128)
        scores = add_operator(final_operator, [scores], probabilities, **options)
    if has_float_output:
        scores = add_operator("DEQUANTIZE", [scores], Tensor("real", scores.shape, np.dtype(np.float32)))
    graph = Graph(source, [scores, add_slice("known", score_count, 1)], operators)
    if temperature:
        # `known_output` is the index of the output that holds the in-distribution score.
        write_metadata(graph, ModelMetadata(list(map(str, range(score_count))), temperature, known_output=1))
    return Model(write_tflite(graph))


@pytest.mark.parametrize(
    ("score_count", "final_operator", "has_float_output", "temperature"),
    [
        (10, None, False, 0.6),
        (300, None, False, 2.5),
        (4, "SOFTMAX", False, None),
        (4, None, True, None),
        (1, "LOGISTIC", False, None),
        (1, "LOGISTIC", True, None),
        (1, None, False, None),
        (1, None, True, None),
    ],
)
def test_c_and_python_predictions_match_floating_point(score_count, final_operator, has_float_output, temperature):
    model = build_head_model(score_count, final_operator, has_float_output, temperature)
    engine, rng, predicted_classes = HostEngine(model), np.random.default_rng(0), set()
    for std in [0, 1, 1, 1, 300] + [3, 40] * 20:
        input_values = rng.normal(ZERO_POINT, std, (1, score_count + 1)).round().clip(-128, 127).astype(np.int8)
        prediction, library = model.postprocess(engine.run(input_values)), engine._library
        assert library.model_best_class() == prediction.index
        # model_known() is the C API's in-distribution flag. It is -1 if the model has no such output.
        assert library.model_known() == {None: -1, False: 0, True: 1}[prediction.is_in_distribution]
        assert library.model_accepted() == prediction.is_accepted == (prediction.is_in_distribution is not False)
        assert prediction.is_in_distribution == (input_values[0, -1] >= ZERO_POINT if temperature else None)

        logits = (input_values[0, :-1].astype(float) - ZERO_POINT) * SCALE
        expected = softmax(logits / (temperature or 1)) if score_count > 1 else expit(logits * [-1, 1])
        assert expected[prediction.index] >= expected.max() - (1 / 256 if final_operator else 0)

        class_count = model.postprocessor.class_count
        c_probabilities = [library.model_probability(index) for index in range(class_count)]
        assert library.model_probability(-1) == library.model_probability(class_count) == -1
        if has_float_output:
            assert prediction.fixed_point_probability is None and set(c_probabilities) == {-1}
        else:
            assert c_probabilities[prediction.index] == prediction.fixed_point_probability
            tolerance = 1 / 250 if final_operator else 2e-4
            assert np.array(c_probabilities) / PROBABILITY_ONE == pytest.approx(expected, abs=tolerance)
        predicted_classes.add(prediction.index)
    assert len(predicted_classes) > 1


@pytest.mark.parametrize(
    ("score_count", "final_operator", "temperature"), [(6, None, 0.3), (4, "SOFTMAX", None), (1, None, None)]
)
def test_c_and_python_apply_the_same_thresholds(score_count, final_operator, temperature):
    model, rng = build_head_model(score_count, final_operator, False, temperature), np.random.default_rng(0)
    # The narrow range makes tied scores and repeated probabilities frequent.
    inputs = rng.integers(ZERO_POINT - 2, ZERO_POINT + 3, (600, 1, score_count + 1)).astype(np.int8)
    predictions = [model.postprocess(run_graph(model.graph, values)) for values in inputs]
    # Each threshold is equal to a probability that occurs, or is 1 LSB above it.
    thresholds = tuple(
        median_low(item.fixed_point_probability for item in predictions if item.index == index) + index % 2
        for index in range(model.postprocessor.class_count)
    )
    model = model.replace_thresholds(ClassThresholds(0.9, thresholds, (5,) * len(thresholds)))
    engine, margins = HostEngine(model), set()
    library = engine._library
    assert [library.model_threshold(index) for index in range(-1, len(thresholds) + 1)] == [-1, *thresholds, -1]
    for values in inputs:
        prediction = model.postprocess(engine.run(values))
        margin = prediction.fixed_point_probability - thresholds[prediction.index]
        is_in_distribution = not temperature or values[0, -1] >= ZERO_POINT
        assert library.model_accepted() == prediction.is_accepted == (margin >= 0 and is_in_distribution)
        margins |= {margin} if is_in_distribution else set()
    assert {-1, 0} <= margins
