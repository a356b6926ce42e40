synthesis:
  source: auto
  lr: null
  terms:
    statistics:
      weight: null
      layers: null
    class:
      weight: null
      margin: null
    disagreement:
      weight: null
      form: null
      temperature: null
    total_variation:
      weight: null
      form: null
    image_norm:
      weight: null
      form: null
    jvp:
      weight: null
  every: 2
  steps: 2
  warmup_rounds: null
  batch_size: 4
  width: 2
  latent_lr: null
  meta_lr: null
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
  steps: 4
  batch_size: 7
  lr: 0.02
  weight_decay: 0.05
  shift: auto
  flip: true
  control: none
  min_fidelity: null
  data: null
  temperature: 6.0
  mix: 0.5
  micro_batch: null
  pool_size: 16384
  images: null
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
  source: custom
  name: null
  factory: tests.faults:student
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
output_dir: distill
checkpoint_every: auto
