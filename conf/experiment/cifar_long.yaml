# @package _global_
# Three times the default steps on five times the images, for a teacher of CIFAR's size.
# Name the model and the student.
defaults:
  - override /task: distill

task:
  effort: 3.0
  pool_size: 32768
synthesis:
  every: 36
eval:
  every: 2000
log_every: 250
