"""Exports trained networks as model.tflite, float.onnx and int8.onnx."""
