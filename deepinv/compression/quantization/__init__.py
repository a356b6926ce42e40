"""Turn a classifier into a QDQ ONNX model with 8-bit or 4-bit weights."""
