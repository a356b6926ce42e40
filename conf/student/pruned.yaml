# @package _global_
# The teacher with whole channels removed. It needs few images, and a gentle recovery.
defaults:
  - override /synthesis: calibration

student:
  source: pruned
  pretrained: false
  ratio: 0.3 # the share of multiply-accumulates to remove
task:
  images: 1024
  steps: 800
  lr: 0.001
  weight_decay: 0.0
  shift: 0.125
  feature_weight: 30.0
jvp:
  kind: none
