"""How each ONNX operator is written in LiteRT's. ``table.py`` lists them all."""
