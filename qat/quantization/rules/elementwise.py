"""Rules that lower traced PyTorch activation functions and elementwise arithmetic to nodes of the quantized graph.

A `Call` is a traced ATen call that depends on the image. A `View` says which node's output holds a PyTorch tensor, and
in which layout.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qat.quantization.activations import UnaryFunction, UnaryOp
from qat.quantization.lowering import Lowering, UnsupportedOperatorError, permute_shape, register_rule
from qat.quantization.nodes import make_quantized_operator
from qat.quantization.rules.linear import add_channel_affine
from qat.quantization.tracing import Call
from qat.quantization.views import View

# These are finite for every input, so a 256-entry lookup table can represent each of them.
UNARY_OPS = (
    *("relu", "relu6", "leaky_relu", "hardtanh", "clamp", "clip", "clamp_min", "clamp_max", "threshold", "abs"),
    *("sigmoid", "hardsigmoid", "tanh", "erf", "silu", "hardswish", "gelu", "mish", "elu", "selu", "celu"),
    *("softplus", "square", "sin", "cos"),
)
ONE, ZERO = torch.ones(()), torch.zeros(())


@register_rule(*UNARY_OPS)
def _lower_unary(lowering: Lowering, call: Call) -> View:
    source, function = lowering.get_input_view(), getattr(torch.ops.aten, call.op_name)
    _, *options = call.arguments.items()
    if any(isinstance(value, Call) or (isinstance(value, Tensor) and value.numel() > 1) for _, value in options):
        raise UnsupportedOperatorError("its arguments other than the input must be scalar constants")
    scalars = {name: float(value) if isinstance(value, Tensor) else value for name, value in options}
    return _add_unary(lowering, source, lambda x: function(x, **scalars))


@register_rule("pow")
def _lower_power(lowering: Lowering, call: Call) -> View | list[View]:
    exponent = call.arguments["exponent"]
    if isinstance(exponent, Call) or torch.as_tensor(exponent).flatten().tolist() not in ([1], [2], [3]):
        raise UnsupportedOperatorError("its exponent must be 1, 2 or 3")
    return _lower_unary(lowering, call)


@register_rule("log")
def _lower_logarithm(lowering: Lowering, call: Call) -> View:
    """Lower `log(x + bound)` or `log(clamp(x, min=bound))`. The positive bound keeps the lookup table finite."""
    source, producer = lowering.get_input_view(), call.source
    bound = producer.arguments.get("other" if producer.op_name == "add" else "min")
    bound = float(bound) if isinstance(bound, Tensor) and bound.numel() == 1 else bound
    if not (isinstance(bound, int | float) and bound > 0):
        raise UnsupportedOperatorError("its argument must have a positive lower bound, as in `log(x + 1e-3)`")
    return _add_unary(lowering, source, lambda x: x.clamp(min=bound).log())


@register_rule("prelu")
def _lower_prelu(lowering: Lowering, call: Call) -> View:
    """Lower PReLU to `slope * x + (1 - slope) * relu(x)`.

    If all channels share one slope, a later pass fuses that expression into a LEAKY_RELU.
    """
    source, slopes = lowering.get_input_view(), call.arguments["weight"].view(-1, *[1] * (len(call.shape) - 2))
    relu = _add_unary(lowering, source, torch.relu)
    terms = [add_channel_affine(lowering, source, slopes, ZERO), add_channel_affine(lowering, relu, 1 - slopes, ZERO)]
    return _add_binary(lowering, terms, "add")


@register_rule("neg")
def _lower_negation(lowering: Lowering, _call: Call) -> View:
    return add_channel_affine(lowering, lowering.get_input_view(), -ONE, ZERO)


@register_rule("add", "sub", "rsub", "mul", "div")
def _lower_arithmetic(lowering: Lowering, call: Call) -> View:
    op_name, left, right = call.op_name, call.arguments["self"], call.arguments["other"]
    if op_name == "rsub":
        op_name, left, right = "sub", right, left
    if call.arguments.get("alpha", 1) != 1 or call.arguments.get("rounding_mode"):
        raise UnsupportedOperatorError("`alpha` and `rounding_mode` are not supported")
    left, right = (
        operand if isinstance(operand, Call) else torch.as_tensor(operand).float() for operand in (left, right)
    )
    if op_name == "div":
        if isinstance(right, Call):
            raise UnsupportedOperatorError("it divides by a tensor that depends on the image")
        op_name, right = "mul", 1 / right
    variable, constant = (left, right) if isinstance(left, Call) else (right, left)
    # Arithmetic with a scalar or vector constant becomes a 1x1 depthwise convolution, which can be folded into an
    # adjacent layer. With any other constant, such as a position embedding, it stays a binary operator.
    if isinstance(constant, Tensor) and constant.squeeze().ndim <= 1 and variable.shape == call.shape:
        scale, offset = (constant, ZERO) if op_name == "mul" else (ONE, constant)
        if op_name == "sub":
            scale, offset = (scale, -offset) if variable is left else (-scale, offset)
        return add_channel_affine(lowering, lowering.get_view(variable), scale, offset)
    return _add_binary(lowering, [lowering.get_view(left), lowering.get_view(right)], op_name)


def _add_unary(lowering: Lowering, source: View, function: UnaryFunction) -> View:
    """Apply `function` directly to `source.node`, because an elementwise operator works in any layout."""
    return replace(source, node=lowering.add_node(UnaryOp(lowering.current_call.name, source.node, function)))


def _add_binary(lowering: Lowering, operands: list[View], op_name: str) -> View:
    """Add the operator for `op_name`, which is "add", "sub" or "mul"."""
    call, (nodes, axis_order) = lowering.current_call, lowering.materialize_operands(operands)
    shape = permute_shape(call.shape, axis_order)
    output = make_quantized_operator(call.name, shape, nodes, op_name.upper(), getattr(torch, op_name))
    return lowering.add_result(output, axis_order)
