"""The in-memory form of a quantized TFLite graph, with a reader, a writer and a validator for .tflite files."""
