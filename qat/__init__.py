"""Quantization-aware training of tiny vision transformers, and their export to int8 TFLite."""

import logging

# Brevitas imports torch.utils.cpp_extension, which warns on a machine that has a CUDA toolkit but no GPU.
# The warning is irrelevant, because this package compiles no CUDA code.
logging.getLogger("torch.utils.cpp_extension").addFilter(
    lambda record: not record.getMessage().startswith("No CUDA runtime is found")
)
