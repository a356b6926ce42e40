synthesis:
  every: 100
  steps: 60
  warmup_rounds: 0
  batch_size: 64
  source: pixels
  lr: 0.2
  terms:
    statistics:
      weight: 60.0
      layers: mean
    class:
      weight: 0.6
      margin: 10.0
    disagreement:
      weight: 0.0
      form: kl
      temperature: 1.0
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
  zoom: 0.4
  rotation: 0.2
  colour: 0.3
  noise: 0.08
  start: 1.0
  window: 0.0
  vary_small: false
  large: null
statistics:
  scope: global
  divergence: kl
  first_layer_weight: 1.0
  targets: null
  carry: 0.0
jvp:
  kind: norm
  weight: 0.001
  every: 4
eval:
  data: null
  every: 500
  batch_size: 64
  holdout: 0
  metric: null
seed: 0
precision: fp64
log_every: 1
controls: false
compile: auto
task:
  images: 4
  classes: null
  steps: 3
  batch_size: 2
  micro_batch: null
  shift: 0.1
  flip: true
  name: calibrate
  layout: nchw
model:
  input_size:
  - 1
  - 28
  - 28
  mean:
  - 0.3
  std:
  - 0.4
  classes: null
  crop: null
  resize: null
  channel_order: null
  scale: null
  output: auto
  source: custom
  name: null
  factory: tests.tiny:teacher
  options: {}
  pretrained: true
  weights: null
  weights_key: null
  trust_pickle: false
student:
  input_size: null
  mean: null
  std: null
  classes: null
  crop: null
  resize: null
  channel_order: null
  scale: null
  output: auto
  source: fashion
  name: student
  factory: null
  options: {}
  pretrained: false
  weights: null
  weights_key: null
  trust_pickle: false
  ratio: null
verifier:
  input_size: null
  mean: null
  std: null
  classes: null
  crop: null
  resize: null
  channel_order: null
  scale: null
  output: auto
  source: none
  name: null
  factory: null
  options: {}
  pretrained: true
  weights: null
  weights_key: null
  trust_pickle: false
prior:
  input_size: null
  mean: null
  std: null
  classes: null
  crop: null
  resize: null
  channel_order: null
  scale: null
  output: auto
  source: none
  name: null
  factory: null
  options: {}
  pretrained: true
  weights: null
  weights_key: null
  trust_pickle: false
wandb:
  mode: disabled
  project: deepinv
  entity: null
  name: null
  group: null
  artifacts: false
output_dir: calibrate
checkpoint_every: auto
