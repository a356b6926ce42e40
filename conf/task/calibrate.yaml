defaults:
  - override /synthesis@_global_.synthesis: calibration

name: calibrate
layout: auto # of calibration.npy: nchw or nhwc. auto: the one that the network or ONNX file takes

# The images, as in task=invert.
images: 128
classes: null
steps: 32
batch_size: 16
micro_batch: null
shift: 0.1
flip: true
