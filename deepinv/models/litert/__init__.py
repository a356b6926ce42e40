"""LiteRT's ``.tflite`` files: written from ONNX graphs, and run."""
