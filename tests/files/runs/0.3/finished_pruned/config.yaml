synthesis:
  every: 60
  steps: 2
  warmup_rounds: 0
  batch_size: 4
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
      weight: 0.0
      form: kl
      temperature: 1.0
    total_variation:
      weight: 20.0
      form: scale_free
    image_norm:
      weight: 10.0
      form: scale_free
    jvp:
      weight: 0.0
  stages:
  - - 0.5
    - 0.7
  - - 1.0
    - 0.3
  min_size: 96
  final_lr: 0.1
  momentum: 0.8
  weight_decay: 0.0
  zoom: 0.0
  rotation: 0.0
  colour: 0.0
  noise: 0.0
  start: 0.7
  window: 0.0
  vary_small: false
  large: calibration
statistics:
  scope: global
  divergence: kl
  first_layer_weight: 1.0
  targets: null
  carry: 0.0
jvp:
  kind: none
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
  steps: 4
  batch_size: 7
  lr: 0.001
  weight_decay: 0.0
  shift: auto
  flip: true
  control: none
  min_fidelity: null
  data: null
  temperature: 6.0
  mix: 0.5
  micro_batch: null
  pool_size: 16384
  images: 8
  feature_weight: 150.0
  features: maps
  optimizer: muon
  inherit: auto
  colour: 0.3
  backdrop: auto
  head_start: 0.25
  autocast: true
  effort: 1.0
  name: distill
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
  source: pruned
  name: null
  factory: null
  options: {}
  pretrained: false
  weights: null
  weights_key: null
  trust_pickle: false
  ratio: 0.7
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
output_dir: finished_pruned
checkpoint_every: auto
