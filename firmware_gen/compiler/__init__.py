"""Compiles a TFLite graph to C for the native engine, this project's own inference runtime.

The entry point is `planning.plan.compile_model`.

Each subpackage imports only those listed before it:

    ir        The graph IR, the lowered program, and compile-time fixed-point arithmetic
    passes    Bit-exact graph optimizations, such as operator fusion and dead-channel elimination
    lowering  Kernel selection and weight packing for one instruction set (see `isa`)
    planning  Tiling, scheduling and arena allocation within the RAM and flash budgets
    codegen   The data for the Jinja templates that generate the C source

docs/architecture.md follows one layer through these stages.
"""
