task:
  name: distill
  stages:
  - images
  - distill
  - judge
  - export
  effort: 1.0
  control: none
  shift: 0.04
  flip: true
  steps: 4
  batch_size: 7
  lr: 0.02
  weight_decay: 0.05
  optimizer: muon
  temperature: 6.0
  feature_weight: 150.0
  colour: 0.3
  mix: 0.5
  backdrop: 0.0
  images: online
  head_start: 0.25
  pool_size: 16384
  inherit: true
  autocast: true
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
student:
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
  factory: tests.faults:student
  pretrained: false
synthesis:
  recipe: fields
  source: pixels
  lr: 0.15
  terms:
    statistics:
      weight: 60.0
      layers: mean
    class:
      weight: 0.5
      margin: 4.0
    disagreement:
      weight: 0.2
      form: kl
      temperature: 1.0
    total_variation:
      weight: 5.0
      form: scale_free
    image_norm:
      weight: 10.0
      form: scale_free
    jvp:
      weight: 0.0
  every: 2
  steps: 2
  warmup_rounds: 0
  batch_size: 4
  stages:
  - - 0.5
    - 0.7
  - - 1.0
    - 0.3
  min_size: 96
  final_lr: 0.1
  momentum: 0.8
  weight_decay: 0.0
  start: 0.7
  window: 0.0
  vary_small: false
  zoom: 0.0
  rotation: 0.0
  colour: 0.0
  noise: 0.0
statistics:
  scope: global
  divergence: kl
  first_layer_weight: 1.0
  carry: 0.0
jvp:
  kind: norm
  weight: 0.001
  every: 4
eval:
  every: 500
  batch_size: 64
  holdout: 0
seed: 0
precision: fp64
compile: false
controls: false
share_real_images: false
log_every: 1
dry_run: false
output_dir: runs/0.4/distill
wandb:
  mode: disabled
