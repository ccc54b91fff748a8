"""The training loop, and its float, distillation and quantization-aware phases."""
