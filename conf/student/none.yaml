source: none
pretrained: false
