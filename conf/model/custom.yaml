source: custom
pretrained: true
