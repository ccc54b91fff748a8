"""The part of each learning task that needs no PyTorch: its targets, postprocessing and metrics."""
