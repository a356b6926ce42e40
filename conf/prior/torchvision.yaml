source: torchvision
pretrained: true
