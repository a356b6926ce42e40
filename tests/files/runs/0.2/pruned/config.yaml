task:
  steps: 4
  batch_size: 7
  lr: 0.001
  weight_decay: 0.0
  shift: 0.125
  flip: true
  data: null
  name: distill
  temperature: 6.0
  mix: 0.5
  micro_batch: null
  pool_size: 16384
  images: 8
  feature_weight: 30.0
  control: none
model:
  source: custom
  name: null
  factory: tests.tiny:teacher
  options: {}
  pretrained: true
  weights: null
  trust_pickle: false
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
student:
  source: pruned
  name: null
  factory: null
  options: {}
  pretrained: false
  weights: null
  trust_pickle: false
  input_size: null
  mean: null
  std: null
  classes: null
  crop: null
  ratio: 0.7
verifier:
  source: none
  name: null
  factory: null
  options: {}
  pretrained: true
  weights: null
  trust_pickle: false
  input_size: null
  mean: null
  std: null
  classes: null
  crop: null
synthesis:
  source: pixels
  every: 100
  steps: 2
  warmup_rounds: 0
  batch_size: 4
  lr: 0.15
  terms:
    statistics:
      weight: 60.0
      layers: mean
    class:
      weight: 0.3
      margin: 0.0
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
    - 0.78
  - - 0.72
    - 0.16
  - - 1.0
    - 0.06
  min_size: 96
  weight_decay: 0.3
  zoom: 0.2
  rotation: 0.2
  colour: 0.3
  noise: 0.08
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
wandb:
  mode: disabled
  project: deepinv
  entity: null
  name: null
  group: null
  artifacts: false
output_dir: pruned
seed: 0
precision: fp64
log_every: 1
checkpoint_every: 100
controls: false
compile: auto
