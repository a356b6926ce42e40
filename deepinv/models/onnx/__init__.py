"""ONNX graphs: export them, open them and run them."""
