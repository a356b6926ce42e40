source: custom
pretrained: false
