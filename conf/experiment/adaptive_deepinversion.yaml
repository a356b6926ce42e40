# @package _global_
# Adaptive DeepInversion (Yin et al. 2020, arXiv 1912.08795): a batch of pixels every 50 steps,
# pushed to where the student differs from the teacher.
defaults:
  - override /task: distill
  - override /synthesis: plain_pixels

synthesis:
  terms:
    disagreement: { weight: 0.2, form: js, temperature: 3.0 }
task:
  temperature: 3.0
  shift: 0.134
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.02
  inherit: false
  feature_weight: 0.0
  colour: 0.0
  backdrop: 0.0
  head_start: 0.0
  mix: 0.0
  images: null
statistics:
  divergence: l2
  first_layer_weight: 10.0
jvp:
  kind: none
