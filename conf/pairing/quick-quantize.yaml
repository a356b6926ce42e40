# @package _global_
task: { images: 32, steps: 16, recovery: { steps: 100 } }
eval: { holdout: 16 }
