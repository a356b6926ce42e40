# Pixels for calibration, and for the held-back images of every verdict.
defaults:
  - pixels
  - _self_

start: 1.0
window: 0.0
lr: 0.2
final_lr: 0.1
momentum: 0.8
# The verdict needs a model to be about as sure of full-size crops as it is of photographs.
stages: [[0.5, 0.65], [0.72, 0.2], [1.0, 0.15]]
zoom: 0.4
vary_small: false
terms:
  statistics: { weight: 60.0 }
  class: { weight: 0.6, margin: 10.0 }
  total_variation: { weight: 2.0 }
  image_norm: { weight: 5.0 }
