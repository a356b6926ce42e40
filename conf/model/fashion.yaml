source: fashion
name: teacher # teacher or student: the two bundled architectures
pretrained: true # load the bundled weights; task=pretrain ignores this
weights: null # a safetensors file to load instead
dropout: 0.0 # before the last layer
