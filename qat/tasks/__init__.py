"""What a network learns: each task's targets, head, loss, postprocessing and metrics.

The PyTorch-free part of each task, which decodes a deployed model's outputs, is in `firmware_gen.tasks`.
"""
