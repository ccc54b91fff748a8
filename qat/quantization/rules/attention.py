"""Lowering rules for softmax, matrix multiplication and scaled dot-product attention."""

import torch

from qat.quantization.lowering import Lowering, UnsupportedOperatorError, register_rule, to_negative_axis
from qat.quantization.nodes import (
    SOFTMAX_QPARAMS,
    Int16Attention,
    Node,
    OperatorNode,
    make_matmul,
    make_quantized_operator,
)
from qat.quantization.quantizers import ActivationQuantizer
from qat.quantization.rules.linear import add_linear
from qat.quantization.tracing import Call
from qat.quantization.views import View

# Up to this length, the uniform probability 1 / length is at least 2 LSB in int8. A longer softmax is lowered to
# `Int16Attention`, which combines an int16 softmax with the following matmul.
MAX_INT8_SOFTMAX_LENGTH = 128
SOFTMAX_OPS = ("softmax", "_softmax")
MATMUL_OPS = ("matmul", "bmm", "mm")


def is_long_softmax(argument: object) -> bool:
    """Return whether `argument` is a softmax that is too long for int8. Dropout after the softmax is ignored."""
    call = _skip_dropout(argument)
    if not (isinstance(call, Call) and call.op_name in SOFTMAX_OPS):
        return False
    return bool(call.shape[call.arguments["dim"]] > MAX_INT8_SOFTMAX_LENGTH)


@register_rule(*SOFTMAX_OPS)
def _lower_softmax(lowering: Lowering, call: Call) -> View:
    axis = to_negative_axis(call.arguments["dim"], len(call.shape))
    if call.shape[axis] <= MAX_INT8_SOFTMAX_LENGTH:
        (scores,), axis_order = lowering.materialize_operands([lowering.get_input_view()], last_axis=axis)
        return lowering.add_result(_make_int8_softmax(call.name, scores, 1.0), axis_order)
    consumers = [
        consumer
        for consumer in lowering.calls
        if consumer.op_name != "dropout" and any(_skip_dropout(value) is call for value in consumer.arguments.values())
    ]
    has_one_matmul_consumer = len(consumers) == 1 and consumers[0].op_name in MATMUL_OPS
    if not (axis == -1 and has_one_matmul_consumer and is_long_softmax(consumers[0].source)):
        raise UnsupportedOperatorError(
            f"a softmax over more than {MAX_INT8_SOFTMAX_LENGTH} values must be the left operand of one matmul"
        )
    # Pass the scores through. `_lower_matmul` applies the softmax, as a part of `Int16Attention`.
    return lowering.get_input_view()


@register_rule("log_softmax")
def _lower_log_softmax(lowering: Lowering, call: Call) -> View:
    """Drop a final log_softmax. It subtracts the same number from all logits, so no probability changes."""
    if call is not lowering.calls[-1]:
        raise UnsupportedOperatorError("it is supported only as the network's last operator")
    return lowering.get_input_view()


@register_rule(*MATMUL_OPS)
def _lower_matmul(lowering: Lowering, call: Call) -> View:
    left, right = call.arguments.values()
    if isinstance(right, torch.Tensor) and right.ndim == 2 and not is_long_softmax(left):
        return add_linear(lowering, lowering.get_view(left), right.T, torch.zeros(right.shape[1]))
    left_node, right_node = _materialize_matrices(lowering, [lowering.get_view(left), lowering.get_view(right)])
    if is_long_softmax(left):
        output: Node = Int16Attention(call.name, left_node, right_node, 1.0)
    else:
        output = make_matmul(call.name, left_node, right_node)
    return View.from_node(lowering.add_node(output)).reshape(call.shape)


@register_rule("scaled_dot_product_attention")
def _lower_attention(lowering: Lowering, call: Call) -> View:
    if any(call.arguments[name] not in (None, False) for name in ("is_causal", "enable_gqa")):
        raise UnsupportedOperatorError("`is_causal` and `enable_gqa` are not supported")
    query, key, value = (lowering.get_view(call.arguments[name]) for name in ("query", "key", "value"))
    *outer_shape, token_count, head_width = key.shape
    token_axis = len(outer_shape)
    transposed_key = lowering.permute_view(key, (*range(token_axis), token_axis + 1, token_axis))
    queries, keys, values = _materialize_matrices(lowering, [query, transposed_key, value])
    # The attention scale becomes the `beta` option of TFLite's SOFTMAX.
    beta = call.arguments["scale"] or head_width**-0.5
    scores = lowering.add_node(make_matmul(f"{call.name}/scores", queries, keys))
    if (mask := call.arguments["attn_mask"]) is not None:
        if not (isinstance(mask, torch.Tensor) and mask.is_floating_point() and mask.isfinite().all()):
            raise UnsupportedOperatorError("its `attn_mask` must be a constant, finite bias")
        bias = lowering.materialize_view(lowering.get_view(mask / beta).expand_to_rank(len(scores.shape)))
        scores = make_quantized_operator(f"{call.name}/biased", scores.shape, [scores, bias], "ADD", torch.add)
        lowering.add_node(scores)
    if token_count > MAX_INT8_SOFTMAX_LENGTH:
        output: Node = Int16Attention(call.name, scores, values, beta)
    else:
        probabilities = lowering.add_node(_make_int8_softmax(f"{call.name}/softmax", scores, beta))
        output = make_matmul(call.name, probabilities, values)
    return View.from_node(lowering.add_node(output)).reshape(call.shape)


def _make_int8_softmax(name: str, scores: Node, beta: float) -> Node:
    quantizer = ActivationQuantizer(SOFTMAX_QPARAMS)
    return OperatorNode(name, scores.shape, [scores], quantizer, "SOFTMAX", lambda x: (x * beta).softmax(-1), beta=beta)


def _skip_dropout(argument: object) -> object:
    return _skip_dropout(argument.source) if isinstance(argument, Call) and argument.op_name == "dropout" else argument


def _materialize_matrices(lowering: Lowering, views: list[View]) -> list[Node]:
    """Return a node for each of `views`. All have the same rank, with a batch axis of size 1 before the matrix axes."""
    if min(len(view.shape) for view in views) < 2:
        raise UnsupportedOperatorError("its operands must be matrices, not vectors")
    rank = max(len(view.shape) + (len(view.shape) == 2 or view.shape[0] != 1) for view in views)
    return [lowering.materialize_view(view.expand_to_rank(rank)) for view in views]
