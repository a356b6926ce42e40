# @package _global_
task: { effort: 0.25 }
eval: { holdout: 16 }
