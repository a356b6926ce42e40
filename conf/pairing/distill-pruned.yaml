# @package _global_
# A pruned teacher needs few images, and a gentle recovery.
task:
  images: auto
  lr: 0.001
  weight_decay: 0.0
jvp:
  kind: none
