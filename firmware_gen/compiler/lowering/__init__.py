"""Lowers each IR node to a `LoweredOp`: selects its C kernel, packs its weights, and splits it into calls.

Subclasses of `Struct` and the `*Call` tuples mirror the C structs in runtime/native/kernels. The fields are documented
there. report.json stores the name `LoweredOp.kernel`, so that name must stay stable. It can differ from the name of the
C function.

Importing this package registers the lowering functions of all operators in `context.LOWERINGS`.
"""

from firmware_gen.compiler.lowering import (  # noqa: F401
    binary,
    convolution,
    depthwise,
    gemm,
    matmul,
    pooling,
    prelu_div,
    reduction,
    resize,
    rowwise,
    strided_copy,
)
