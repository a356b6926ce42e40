source: timm
pretrained: true
