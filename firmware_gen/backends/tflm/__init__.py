"""The TensorFlow Lite Micro (TFLM) backend. It runs the .tflite file with the user's own build of TFLM."""
