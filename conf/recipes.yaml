# The recipes that synthesis=NAME chooses. A key that the user gives always replaces the recipe's.
# deepinv/options.py explains each key, and docs/inversion.md each term. The values are those for
# 224 pixels, which deepinv/jobs/recipe_plan.py adapts to the model.

pixels:
  source: pixels
  lr: 0.15
  final_lr: 0.15
  momentum: 0.6
  weight_decay: 0.3
  start: 0.0
  window: 2.5
  vary_small: true
  stages: [[0.5, 0.78], [0.714, 0.15], [1.0, 0.07]]
  min_size: 96
  zoom: 0.2
  rotation: 0.2
  colour: 0.3
  noise: 0.08
  terms:
    statistics: { weight: 32.0, layers: mean }
    class: { weight: 1.0, margin: 12.0 }
    disagreement: { weight: 0.0, form: kl, temperature: 1.0 }
    total_variation: { weight: 6.0, form: scale_free }
    image_norm: { weight: 20.0, form: scale_free }
    jvp: { weight: 0.0 }
  every: 100
  steps: 60
  warmup_rounds: 0
  batch_size: 64

# For calibration.
calibration:
  extends: pixels
  lr: 0.2
  final_lr: 0.1
  momentum: 0.8
  start: 1.0
  window: 0.0
  vary_small: false
  # A model should be about as sure of full-size crops as it is of photographs.
  stages: [[0.5, 0.65], [0.72, 0.2], [1.0, 0.15]]
  zoom: 0.4
  terms:
    statistics: { weight: 60.0 }
    class: { weight: 0.6, margin: 10.0 }
    total_variation: { weight: 2.0 }
    image_norm: { weight: 5.0 }

# Many varied images for distillation: each starts as a random colour field, and moves little.
fields:
  extends: calibration
  lr: 0.15
  weight_decay: 0.0
  start: 0.7
  stages: [[0.5, 0.7], [1.0, 0.3]]
  zoom: 0.0
  rotation: 0.0
  colour: 0.0
  noise: 0.0
  terms:
    class: { weight: 0.5, margin: 4.0 }
    disagreement: { weight: 0.2 }
    total_variation: { weight: 5.0 }
    image_norm: { weight: 10.0 }
  every: 60
  steps: 32

# Images for pruning come before the cut, so there is no student to disagree with.
pruning:
  extends: fields
  steps: 24
  terms:
    disagreement: { weight: 0.0 }
    total_variation: { weight: 20.0 }

# Drawn shapes and strokes, and a few steps that make them excite the model as photographs do.
# Unrefined, they drive no feature far, and so would miss a range that is clipped.
drawn:
  source: drawn
  lr: 0.025
  stages: [[0.5, 2], [1.0, 1]]
  min_size: 96
  terms:
    statistics: { weight: 3.0, layers: sum }
    class: { weight: 0.5, margin: 0.0 }
    disagreement: { weight: 0.0, form: kl, temperature: 1.0 }
    total_variation: { weight: 0.0, form: scale_free }
    image_norm: { weight: 0.0, form: scale_free }
    jvp: { weight: 0.0 }
  steps: 12
  warmup_rounds: 0
  batch_size: 16

generator:
  source: generator
  width: 32
  lr: 0.01
  latent_lr: 0.3
  meta_lr: 0.0
  terms:
    statistics: { weight: 3.0, layers: sum }
    class: { weight: 0.5, margin: 0.0 }
    disagreement: { weight: 0.2, form: kl, temperature: 1.0 }
    total_variation: { weight: 0.0, form: scale_free }
    image_norm: { weight: 0.0, form: scale_free }
    jvp: { weight: 0.0 }
  every: 16
  steps: 16
  warmup_rounds: 1
  batch_size: 64

# The source and weights of DeepInversion (Yin et al. 2020). experiment=deepinversion adds the rest.
plain_pixels:
  source: plain_pixels
  lr: 0.25
  stages: [[0.5, 2], [1.0, 1]]
  min_size: 1
  terms:
    statistics: { weight: 0.01, layers: sum }
    class: { weight: 1.0, margin: 0.0 }
    disagreement: { weight: 0.0, form: kl, temperature: 1.0 }
    total_variation: { weight: 1.0e-4, form: published }
    image_norm: { weight: 1.0e-5, form: published }
    jvp: { weight: 0.0 }
  every: 50
  steps: 3000
  warmup_rounds: 0
  batch_size: 64

# The images of an earlier task=invert stand in for synthesis.
folder:
  source: folder
  data: null
