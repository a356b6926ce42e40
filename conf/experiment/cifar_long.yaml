# @package _global_
# Four times the default work, for a teacher of CIFAR's size. Name the model and the student.
defaults:
  - override /task: distill

task:
  effort: 4.0
  pool_size: 32768
eval:
  every: 2000
log_every: 250
