"""Converts a float network into a fake-quantized one that matches the exported int8 graph.

The stages are: `tracing` (ATen calls), `lowering` and `rules` (channels-last nodes), `passes` (graph optimization),
`insert_quantizers`, and `calibration`. `network.QuantizedNetwork` runs every stage except calibration.
It also holds the result.
"""
