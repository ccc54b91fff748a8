"""Image classification, with calibrated probabilities and out-of-distribution (OOD) detection.

The `metrics` module must stay importable without PyTorch, because `qat eval` uses it.
"""
