task:
  name: quantize
  stages:
  - images
  - quantize
  - judge
  - export
  effort: 1.0
  control: none
  shift: 0.1
  flip: true
  images: 4
  steps: 3
  batch_size: 2
  weight_bits: 8
  activation_bits: 8
  target: generic
  attempts:
  - full
model:
  input_size:
  - 1
  - 28
  - 28
  mean:
  - 0.3
  std:
  - 0.4
  channel_order: rgb
  scale: 1
  output: classification
  source: custom
  factory: tests.tiny:teacher
  pretrained: true
synthesis:
  recipe: calibration
  source: pixels
  lr: 0.2
  terms:
    statistics:
      weight: 60.0
      layers: mean
    class:
      weight: 0.6
      margin: 10.0
    total_variation:
      weight: 2.0
      form: scale_free
    image_norm:
      weight: 5.0
      form: scale_free
    jvp:
      weight: 0.0
  stages:
  - - 0.5
    - 0.65
  - - 0.72
    - 0.2
  - - 1.0
    - 0.15
  min_size: 96
  final_lr: 0.1
  momentum: 0.8
  weight_decay: 0.3
  start: 1.0
  window: 0.0
  vary_small: false
  zoom: 0.4
  rotation: 0.2
  colour: 0.3
  noise: 0.08
statistics:
  scope: global
  divergence: kl
  first_layer_weight: 1.0
  carry: 0.0
eval:
  batch_size: 64
  holdout: 0
seed: 0
precision: fp64
compile: false
controls: false
share_real_images: false
log_every: 1
dry_run: false
output_dir: runs/0.4/quantize
wandb:
  mode: disabled
