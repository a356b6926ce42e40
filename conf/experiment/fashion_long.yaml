# @package _global_
# The bundled teacher and student at full strength.
defaults:
  - override /task: distill

task:
  steps: 20000
eval:
  every: 2000
log_every: 250
