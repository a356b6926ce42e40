# @package _global_
task: { steps: 950 }
