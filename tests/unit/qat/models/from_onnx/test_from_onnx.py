"""Imports ONNX classifiers as PyTorch networks, and compares their outputs with ONNX Runtime's.

In `GraphBuilder`, `add_stem` adds a convolution with 8 output channels. `add_head` adds a ReLU, a global average pool
and a linear classifier.
"""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat import api
from qat.export.float_onnx import export_float_onnx
from qat.models import from_onnx
from tests.support.export_checks import assert_same_function, make_random_images, quantize_network
from tests.support.onnx_models import CLASS_COUNT, SIZE, GraphBuilder, assert_matches_file, import_file, run_file
from tests.support.oracle import run_onnx


@pytest.fixture(autouse=True)
def clear_verification_cache(monkeypatch):
    monkeypatch.setattr(from_onnx, "_verifications", {})


def assert_exportable(network):
    images = make_random_images(SIZE)
    assert_same_function(quantize_network(network, SIZE), network, images)
    exported_logits = run_onnx(export_float_onnx(network, InputSpec.square(SIZE)), images[:1].numpy())
    np.testing.assert_allclose(exported_logits, network(images[:1]).detach(), atol=1e-4)


def center_channels(graph):
    rows = graph.add("Reshape", [-1, SIZE * SIZE]).output
    return graph.add("Sub", graph.add("ReduceMean", [1]).output, source=rows).add("Reshape", [-1, 8, SIZE, SIZE])


def add_keras_layer_norm(graph, is_centered_first):
    """Add a LayerNorm over the channels, in either of the two decompositions that tf2onnx writes for Keras."""
    x, gamma, beta = graph.output, graph.make_weights(8, 1, 1), graph.add_constant(graph.make_weights(8, 1, 1))
    mean = graph.add("ReduceMean", [1]).output
    centered = graph.add("Sub", mean, source=x).output
    graph.add("Mul", centered).add("ReduceMean", [1]).add("Add", 1e-6).add("Sqrt").add("Reciprocal")
    scale = graph.add("Mul", gamma).output
    if is_centered_first:
        return graph.add("Mul", centered).add("Add", beta)
    offset = graph.add("Sub", graph.add("Mul", mean).output, source=beta).output
    return graph.add("Mul", scale, source=x).add("Add", offset)


# Each function adds the nodes under test, between the first convolution and the pooled classifier.
BODIES = {
    "reshape with -1 that does not flatten": center_channels,
    "reversed slice": lambda graph: graph.add("Slice", [-1], [-(2**62)], [1], [-1]),
    "gather of several channels": lambda graph: graph.add("Gather", [4, 5, 6, 7, 0, 1, -6, -5], axis=1),
    "same max pool": lambda graph: graph.add("MaxPool", kernel_shape=[2, 2], pads=[0, 0, 1, 1]),
    "same average pool": lambda graph: graph.add("AveragePool", kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
    "asymmetric pool with ceil_mode": lambda graph: graph.add(
        "MaxPool", kernel_shape=[3, 3], strides=[3, 3], pads=[0, 0, 1, 1], ceil_mode=1
    ),
    "average that excludes padding": lambda graph: graph.add(
        "AveragePool", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]
    ),
    "selu constants": lambda graph: graph.add("Selu", alpha=2.0, gamma=3.0),
    "empty axes": lambda graph: graph.add("ReduceSum", noop_with_empty_axes=1),
    "layer norm axis": lambda graph: graph.add("LayerNormalization", graph.make_weights(SIZE), axis=2),
    "keras layer norm": lambda graph: add_keras_layer_norm(graph, is_centered_first=True),
    "older keras layer norm": lambda graph: add_keras_layer_norm(graph, is_centered_first=False),
    "identity resize": lambda graph: graph.add("Resize", "", "", [1, 8, SIZE, SIZE], mode="linear"),
}


@pytest.mark.parametrize("body", BODIES)
def test_graph_matches_onnx_runtime_and_is_exportable(body, tmp_path):
    assert_exportable(assert_matches_file(BODIES[body](GraphBuilder().add_stem()).add_head().save(tmp_path)))


def test_keras_global_pool_is_exportable(tmp_path):
    graph = GraphBuilder(("n", SIZE, SIZE, 3)).add("Transpose", perm=[0, 3, 1, 2]).add_stem().add("GlobalAveragePool")
    path = graph.add("Squeeze", [2, 3]).add_classifier().add("Softmax").save(tmp_path)
    assert_exportable(assert_matches_file(path, lambda logits: logits.softmax(1)))


@pytest.mark.parametrize("batch_size", [1, 2, "n"])
def test_squeeze_without_axes_keeps_images_separate(batch_size, tmp_path):
    graph = GraphBuilder((batch_size, 3, SIZE, SIZE)).add_stem().add("GlobalAveragePool").add("Squeeze")
    graph.add("MatMul", graph.make_weights(8, 6)).add("Relu").add("MatMul", graph.make_weights(6, CLASS_COUNT))
    assert_exportable(assert_matches_file(graph.save(tmp_path)))


def test_gemm_after_squeeze_without_axes_accepts_a_dynamic_batch(tmp_path):
    graph = GraphBuilder(("n", 3, SIZE, SIZE)).add_stem().add("GlobalAveragePool").add("Squeeze").add_classifier()
    assert_exportable(assert_matches_file(graph.save(tmp_path)))


@pytest.mark.parametrize("shape", [(-1, 3, -1, -1), ("batch", "channels", "height", "width"), (None, 3, None, None)])
def test_dynamic_dimensions_use_the_default_size(shape, tmp_path):
    path = GraphBuilder(shape).add_stem().add_head().save(tmp_path)
    assert from_onnx.read_onnx_input_size(path) == from_onnx.DEFAULT_INPUT_SIZE
    assert_matches_file(path)


def test_unsorted_nodes_are_sorted(tmp_path):
    graph = GraphBuilder().add_stem().add_head()
    graph.nodes.reverse()
    assert_matches_file(graph.save(tmp_path))


@pytest.mark.parametrize("input_dtype", [np.float32, np.float16])
def test_float16_file_is_imported_as_float32(input_dtype, tmp_path):
    graph = GraphBuilder(dtype=np.float16).add("Cast", to=onnx.TensorProto.FLOAT16).add_stem().add_head()
    graph.add("Cast", to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(input_dtype)))
    assert_exportable(assert_matches_file(graph.save(tmp_path, input_dtype=input_dtype), tolerance=5e-3))


class Encoder(nn.Module):
    """A transformer whose exported attention has the tokens on axis 0, and the batch merged with the heads."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, CLASS_COUNT)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, images):
        return self.head(self.encoder(self.stem(images).flatten(2).transpose(1, 2)).mean(1))


@pytest.mark.parametrize(("batch_size", "opset"), [(1, 17), (4, 17), (1, 14)])
def test_attention_matches_at_any_batch_size(batch_size, opset, tmp_path):
    torch.manual_seed(0)
    path, example = str(tmp_path / "net.onnx"), torch.zeros(batch_size, 3, SIZE, SIZE)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Encoder().eval(), (example,), path, opset_version=opset, dynamo=False)
    network = assert_matches_file(path)
    assert_exportable(network)
    network.train()(make_random_images(SIZE)).square().sum().backward()
    assert all(parameter.grad.any() for name, parameter in network.named_parameters() if name.endswith("weight"))


def test_single_sigmoid_output_becomes_two_logits_with_the_same_probability(tmp_path):
    path = GraphBuilder().add_stem().add_head(1).add("Sigmoid").save(tmp_path)
    assert_matches_file(path, lambda logits: logits.softmax(1)[:, 1:], class_count=2)


POST_CLASSIFIER_NODES = {
    "batch norm": lambda graph: graph.add("BatchNormalization", *np.abs(graph.make_weights(4, CLASS_COUNT)) + 0.5),
    "folded batch norm": lambda graph: graph.add("Mul", graph.make_weights(CLASS_COUNT)).add(
        "Add", graph.make_weights(CLASS_COUNT)
    ),
    "reshape": lambda graph: graph.add("Reshape", [-1, CLASS_COUNT]),
}


@pytest.mark.parametrize("case", POST_CLASSIFIER_NODES)
def test_classifier_is_replaced_despite_per_class_nodes_after_it(case, tmp_path):
    path = POST_CLASSIFIER_NODES[case](GraphBuilder().add_stem().add_head()).save(tmp_path)
    assert_matches_file(path)
    assert import_file(path, class_count=2)(make_random_images(SIZE)).shape == (4, 2)


def test_layer_names_match_the_checkpoint_keys_of_earlier_releases(tmp_path):
    graph = GraphBuilder().add_stem().add("Relu").add("Reshape", [1, 8, SIZE, SIZE])
    graph.add("Conv", graph.make_weights(8, 8, 1, 1)).add("Add", graph.make_weights(8, 1, 1)).add_head()
    graph.nodes[-1].name = "logits"
    names = [name for name, _ in import_file(graph.save(tmp_path)).network.named_children()]
    assert names == ["Conv", "Conv_3", "logits_7", "Conv__norm", "Conv_3__norm"]


@pytest.mark.parametrize(
    ("function", "batch_size"),
    [(lambda x: x.relu() * 1.01, 1), (lambda x: (x + x.mean(0) - x[0]).relu(), 3)],
    ids=["wrong values", "mixed images"],
)
def test_output_mismatch_raises_an_error_that_names_the_first_differing_node(
    function, batch_size, tmp_path, monkeypatch
):
    monkeypatch.setitem(from_onnx.operators.OPERATORS, "Relu", lambda _attributes: function)
    path = GraphBuilder().add_stem().add("Relu", name="first").add_head().save(tmp_path)
    with pytest.raises(InputError, match=f"Relu 'first' is the first node that differs .* batch size {batch_size}"):
        import_file(path)


def test_huge_activations_during_import_verification_are_not_a_mismatch(tmp_path):
    graph = GraphBuilder().add_stem().add("Mul", 1e18)
    assert_matches_file(graph.add("LayerNormalization", graph.make_weights(SIZE)).add_head().save(tmp_path))


def test_layer_norm_pattern_with_mean_absolute_deviation_as_variance_is_rejected(tmp_path):
    graph = GraphBuilder().add_stem()
    x = graph.output
    centered = graph.add("Sub", graph.add("ReduceMean", [1]).output, source=x).output
    std = graph.add("Abs").add("ReduceMean", [1]).add("Add", 1e-5).add("Sqrt").output
    with pytest.raises(InputError, match="'divide' is the first node that differs"):
        import_file(graph.add("Div", std, source=centered, name="divide").add_head().save(tmp_path))


def test_final_softmax_over_another_axis_is_rejected(tmp_path):
    with pytest.raises(InputError, match="final Softmax 'batch_softmax'"):
        import_file(GraphBuilder().add_stem().add_head().add("Softmax", axis=0, name="batch_softmax").save(tmp_path))


def test_file_is_verified_once_until_it_changes(tmp_path, monkeypatch):
    calls, verify_import = [], from_onnx.verify_import
    monkeypatch.setattr(from_onnx, "verify_import", lambda *arguments: calls.append(1) or verify_import(*arguments))
    path = GraphBuilder().add_stem().add_head().save(tmp_path)
    import_file(path), import_file(path, class_count=2)
    assert len(calls) == 1
    import_file(GraphBuilder().add_stem().add("Tanh").add_head().save(tmp_path))
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (GraphBuilder((1, 4, 16, 16)).add("Relu"), "RGB or grayscale image"),
        (GraphBuilder().add_stem().add("Add", "missing").add_head(), "no node produces 'missing'"),
        (GraphBuilder().add_stem().add("Relu", domain="vendor").add_head(), "custom domain 'vendor'"),
        (GraphBuilder().add_stem().add("Relu", unknown=1).add_head(), "ONNX Runtime cannot run"),
        (GraphBuilder().add_stem().add("Resize", "", [1, 1, 2.0, 2]).add_head(), "Resize .* changes the size"),
        (GraphBuilder().add_stem().add_head().add("Mul", np.nan), "NaN"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"size": 16}])
def test_unusable_file_is_rejected_before_training(graph, message, options, tmp_path):
    with pytest.raises(InputError, match=message):
        api.train(model=graph.save(tmp_path), normalize="0:1", epochs=0, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_file_with_non_square_input_can_be_imported_for_an_existing_training_run(tmp_path):
    images = make_random_images(SIZE)
    expected = run_file(GraphBuilder().add_stem().add_head().save(tmp_path), images)
    path = GraphBuilder((1, 3, 12, 16)).add_stem().add_head().save(tmp_path)
    torch.testing.assert_close(import_file(path)(images), expected)


def test_size_that_differs_from_the_fixed_size_is_reported(tmp_path, capsys):
    path = GraphBuilder().add_stem().add_head().save(tmp_path)
    from_onnx.check_onnx_input(path, InputSpec.square(SIZE))
    assert not any(capsys.readouterr())
    from_onnx.check_onnx_input(path, InputSpec.square(32))
    assert "exported for 16 px" in "".join(capsys.readouterr())


@pytest.mark.parametrize("flat_shape", [[1, -1], [-1, 8 * SIZE * SIZE]])
def test_size_incompatible_with_a_fixed_graph_is_rejected(flat_shape, tmp_path):
    path = GraphBuilder().add_stem().add("Reshape", flat_shape).add_classifier(8 * SIZE * SIZE).save(tmp_path)
    with pytest.raises(InputError, match="fixed input size of 16 px, and cannot take --size 32"):
        api.train(model=path, normalize="0:1", size=32, epochs=0, out=tmp_path / "run")


@pytest.mark.parametrize("op_type", ["Concat", "Pad"])
def test_batch_stays_in_channels_last_memory(op_type, tmp_path):
    builder = GraphBuilder().add_stem()
    if op_type == "Concat":
        builder.add("Concat", builder.output, axis=1)
    else:
        builder.add("Pad", [0, 0, 0, 0, 0, 8, 1, 1])
    path = builder.add("Conv", builder.make_weights(8, 16, 1, 1)).add_head().save(tmp_path)
    network, inputs = assert_matches_file(path), []
    convolution = [layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)][-1]
    convolution.register_forward_pre_hook(lambda _layer, arguments: inputs.extend(arguments))
    network(torch.rand(2, SIZE, SIZE, 3))
    assert inputs[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("op_type", ["AveragePool", "MaxPool"])
def test_input_size_that_a_fixed_size_global_pool_cannot_cover_is_rejected(op_type, tmp_path):
    builder = GraphBuilder().add_stem().add(op_type, kernel_shape=[SIZE] * 2, strides=[SIZE] * 2)
    path = builder.add("Flatten").add_classifier().save(tmp_path)
    with pytest.raises(InputError, match=f"cannot take --size 24.*{op_type} 'value_1'"):
        from_onnx.check_onnx_input(path, InputSpec.square(24))


def test_full_size_pool_followed_by_a_global_pool_accepts_another_input_size(tmp_path, capsys):
    builder = GraphBuilder().add_stem().add("MaxPool", kernel_shape=[SIZE] * 2, strides=[SIZE] * 2)
    from_onnx.check_onnx_input(builder.add_head().save(tmp_path), InputSpec.square(2 * SIZE))
    assert "exported for 16 px" in "".join(capsys.readouterr())
