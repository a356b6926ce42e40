# @package _global_
# A pruned teacher needs few images, and a gentle recovery.
task:
  images: 1024
  steps: 800
  lr: 0.001
  weight_decay: 0.0
  shift: 0.125
  feature_weight: 30.0
jvp:
  kind: none
