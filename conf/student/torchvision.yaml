source: torchvision
pretrained: false
