# @package _global_
task: { images: 64, steps: 20 }
