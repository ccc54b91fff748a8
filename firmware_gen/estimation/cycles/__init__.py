"""The Cortex-M cycle model, which estimates a firmware's latency without hardware.

`emulator` runs the firmware's machine code and records a sampled execution trace. `cost_model` converts that trace to
cycles, using the core's pipeline model (`pipelines`) and the board's flash timing. `engine_profile` combines
`emulator` and `cost_model` to estimate the cycles of each kernel call of a compiled network.
docs/latency.md describes the cycle model and its limits.
"""
