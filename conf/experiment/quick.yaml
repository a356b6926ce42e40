# @package _global_
# A first look at any job, with about a quarter of its work.
task:
  effort: 0.25
