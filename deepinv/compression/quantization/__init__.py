"""Post-training quantization of a float ONNX graph, to QDQ form with 8-bit or 4-bit weights."""
