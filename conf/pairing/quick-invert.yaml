# @package _global_
task: { effort: 0.25 }
