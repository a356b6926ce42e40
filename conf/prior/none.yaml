source: none
pretrained: true
