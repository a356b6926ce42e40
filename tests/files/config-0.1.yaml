task:
  steps: 1
  batch_size: 64
  lr: 0.01
  weight_decay: 0.02
  shift: 0.04
  flip: true
  data: null
  name: distill
  temperature: 6.0
  mix: 0.5
  pool_size: 50000
  control: none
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
synthesis:
  every: 25
  steps: 16
  warmup_rounds: 1
  batch_size: 64
  width: 32
  lr: 0.01
  latent_lr: 0.3
  terms:
    statistics:
      weight: 3.0
    class:
      weight: 0.5
    disagreement:
      weight: 0.2
statistics:
  scope: global
  divergence: kl
jvp:
  kind: norm
  weight: 0.001
  every: 4
eval:
  data: null
  every: 500
  batch_size: 250
wandb:
  mode: auto
  project: deepinv
  entity: null
  name: null
output_dir: run
seed: 0
precision: auto
log_every: 50
