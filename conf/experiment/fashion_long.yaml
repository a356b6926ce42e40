# @package _global_
# The bundled teacher and student at full strength, for clean accuracy.
defaults:
  - override /task: distill

task:
  steps: 18000
  pool_size: 50000
synthesis:
  terms:
    disagreement: { weight: 1.0 } # too strong for a short run
jvp:
  kind: none
eval:
  every: 2000
log_every: 250
