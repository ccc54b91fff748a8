"""The ONNX float model that the integer model is compared with."""

import numpy as np

from firmware_gen.model.float_model import FloatModel
from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import Graph, Operator, make_activation, make_int32_constant
from firmware_gen.tflite.writer import write_tflite
from tests.support.color_classifier import write_color_onnx


def test_single_logit_is_thresholded_at_zero(tmp_path):
    image, logit = make_activation("image", (1, 6, 4, 3), 1 / 128, 0), make_activation("logit", (1,), 1 / 128, 0)
    operator = Operator("MEAN", [image, make_int32_constant("axes", [1, 2, 3])], [logit])
    model = Model(write_tflite(Graph(image, [logit], [operator])))
    float_model = FloatModel(write_color_onnx(tmp_path / "net.onnx", np.ones((3, 1))), model)
    assert [float_model.predict_class(np.full(image.shape, level, np.int8)) for level in (-5, 5)] == [0, 1]
