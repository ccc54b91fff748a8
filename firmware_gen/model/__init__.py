"""Loads and validates a .tflite model, and converts images to its input tensor."""
