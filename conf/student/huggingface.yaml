source: huggingface
pretrained: false
