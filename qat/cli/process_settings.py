"""Process-wide settings that reduce the `qat` command's CPU time. The Python API leaves them to its caller."""

import gc
import os

# Importing PyTorch and tracing a network allocate about a million long-lived objects. At the default threshold, the
# garbage collector spends seconds scanning them.
GC_THRESHOLD = 100_000
# The base-2 logarithm of the cycles for which an idle BLAS thread of NumPy or SciPy busy-waits. The default, 28, takes
# the CPU from PyTorch's threads. PyTorch's own busy-waiting is kept: without it, training takes 1.5 times as long.
OPENBLAS_THREAD_TIMEOUT = "18"


def configure_process() -> None:
    """Apply the settings. Call this before importing NumPy, which reads the environment when it loads."""
    gc.set_threshold(GC_THRESHOLD)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", OPENBLAS_THREAD_TIMEOUT)
