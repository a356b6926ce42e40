source: timm
pretrained: false
