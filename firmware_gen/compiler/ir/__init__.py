"""The intermediate representations of the compiler, and the arithmetic that it evaluates at compile time."""
