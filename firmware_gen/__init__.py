"""Generates firmware from an int8 .tflite model, and verifies it. This package never imports PyTorch."""
