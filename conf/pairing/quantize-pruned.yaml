# @package _global_
# Pruning needs more images than calibration does, and cheaper ones. They serve both.
task:
  images: 1024
  steps: 16
  batch_size: 64
  shift: 0.125
jvp:
  kind: none
