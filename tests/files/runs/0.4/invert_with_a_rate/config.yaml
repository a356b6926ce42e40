task:
  name: invert
  stages:
  - invert
  effort: 1.0
  shift: 0.1
  flip: true
  images: 4
  steps: 3
  batch_size: 2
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
  recipe: pixels
  source: pixels
  lr: 0.1
  terms:
    statistics:
      weight: 32.0
      layers: mean
    class:
      weight: 0.55
      margin: 4.4399999999999995
    total_variation:
      weight: 6.0
      form: scale_free
    image_norm:
      weight: 20.0
      form: scale_free
    jvp:
      weight: 0.0
  stages:
  - - 0.5
    - 0.78
  - - 0.714
    - 0.15
  - - 1.0
    - 0.07
  min_size: 96
  final_lr: 0.15
  momentum: 0.6
  weight_decay: 0.3
  start: 1.0
  window: 0.0
  vary_small: true
  zoom: 0.2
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
seed: 0
precision: fp64
compile: false
share_real_images: false
log_every: 1
dry_run: false
output_dir: runs/0.4/invert_with_a_rate
wandb:
  mode: disabled
