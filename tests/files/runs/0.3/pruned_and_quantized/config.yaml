synthesis:
  every: 60
  steps: 24
  warmup_rounds: 0
  batch_size: 64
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
log_every: 16
controls: false
compile: auto
task:
  images: 4
  classes: null
  steps: 16
  batch_size: 2
  micro_batch: null
  shift: 0.125
  flip: true
  control: none
  min_fidelity: null
  data: null
  weight_bits: 8
  activation_bits: 8
  target: generic
  recovery:
    steps: 100
    batch_size: 4
  name: quantize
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
  ratio: 0.3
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
output_dir: pruned_and_quantized
checkpoint_every: auto
