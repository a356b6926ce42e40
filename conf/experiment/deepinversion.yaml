# @package _global_
# DeepInversion's ImageNet recipe (Yin et al. 2020, arXiv 1912.08795), for whichever model you name.
defaults:
  - override /task: invert
  - override /synthesis: plain_pixels

task:
  steps: 3000 # 2,000 at half size, then 1,000 at full size
  shift: 0.134 # 30 of 224 pixels
statistics:
  divergence: l2
  first_layer_weight: 10.0
