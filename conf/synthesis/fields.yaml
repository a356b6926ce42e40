# Many varied images for distillation: each starts as a random colour field, and moves little.
defaults:
  - pixels
  - _self_

lr: 0.15
final_lr: 0.1
momentum: 0.8
weight_decay: 0.0
start: 0.7
window: 0.0
vary_small: false
large: calibration # large images that are not distorted end up black and white
stages: [[0.5, 0.7], [1.0, 0.3]]
zoom: 0.0
rotation: 0.0
colour: 0.0
noise: 0.0
terms:
  statistics: { weight: 60.0 }
  class: { weight: 0.5, margin: 4.0 }
  disagreement: { weight: 0.2 }
  total_variation: { weight: 20.0 }
  image_norm: { weight: 10.0 }

every: 60
steps: 32
