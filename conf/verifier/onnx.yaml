source: onnx
pretrained: true
