source: huggingface
pretrained: true
