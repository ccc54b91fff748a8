"""The lowering rule of each supported ATen operator. Any network that uses only these operators can be exported.

A rule is a function that `lowering.register_rule` decorates. It takes a `Lowering` (the builder of the quantized
graph) and a `Call` (one traced operator). The rule adds nodes to the graph, and returns a strided `View` of the result.
Importing this package registers all rules.
"""

from qat.quantization.rules import attention, data_movement, elementwise, linear, reductions

__all__ = ["attention", "data_movement", "elementwise", "linear", "reductions"]
