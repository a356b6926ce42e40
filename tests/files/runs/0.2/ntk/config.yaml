task:
  name: ntk
  data: null
  images: 4
  kind: trace
  classes:
  - 0
  - 1
  - 2
  - 3
  micro_batch: null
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
  source: none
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
  source: generator
  every: 25
  steps: 16
  warmup_rounds: 1
  batch_size: 64
  lr: 0.01
  terms:
    statistics:
      weight: 3.0
      layers: sum
    class:
      weight: 0.5
      margin: 0.0
    disagreement:
      weight: 0.2
      form: kl
      temperature: 1.0
    total_variation:
      weight: 0.0
      form: scale_free
    image_norm:
      weight: 0.0
      form: scale_free
    jvp:
      weight: 0.0
  width: 32
  latent_lr: 0.3
  meta_lr: 0.0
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
output_dir: ntk
seed: 0
precision: fp64
log_every: 1
checkpoint_every: 100
controls: false
compile: auto
