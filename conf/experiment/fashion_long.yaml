# @package _global_
# The bundled teacher and student at full strength, for clean accuracy.
defaults:
  - override /task: distill

task:
  steps: 18000
  pool_size: 50000
  # With this many steps, soft labels alone are enough.
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.02
  inherit: false
  feature_weight: 0.0
  colour: 0.0
  head_start: 0.0
  autocast: false
synthesis:
  every: 25
  terms:
    disagreement: { weight: 1.0 } # too strong for a short run
jvp:
  kind: none
eval:
  every: 2000
log_every: 250
