task:
  images: 4
  classes: null
  steps: 3
  batch_size: 2
  micro_batch: null
  shift: 0.1
  flip: true
  name: invert
model:
  source: fashion
  name: teacher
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
student:
  source: fashion
  name: student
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
  ratio: null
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
  steps: 60
  warmup_rounds: 0
  batch_size: 64
  lr: 0.15
  terms:
    statistics:
      weight: 20.0
      layers: mean
    class:
      weight: 1.0
      margin: 12.0
    disagreement:
      weight: 0.0
      form: kl
      temperature: 1.0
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
  kind: norm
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
output_dir: finished_invert
seed: 0
precision: fp64
log_every: 1
checkpoint_every: 100
controls: false
compile: auto
