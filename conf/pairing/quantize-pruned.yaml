# @package _global_
# Pruning needs more images than calibration does, and cheaper ones. They serve both.
task:
  images: 512
  steps: 24
  batch_size: 64
  shift: 0.125
jvp:
  kind: none
