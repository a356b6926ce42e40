# @package _global_
# FastDFKD (Fang et al. 2022, arXiv 2112.06253): ten steps from a meta-learned generator.
defaults:
  - override /task: distill
  - override /synthesis: generator

synthesis:
  width: 64
  lr: 0.002
  latent_lr: 0.01
  meta_lr: 0.001
  batch_size: 256
  steps: 10
  every: 400
  warmup_rounds: 20
  terms:
    # The paper's 10 acts through the batch's share of 0.1, which statistics.carry divides out.
    statistics: { weight: 1.0 }
    class: { weight: 0.5 }
    disagreement: { weight: 1.33 }
task:
  steps: 80000 # 200 rounds
  batch_size: 256
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.02
  inherit: false
  feature_weight: 0.0
  colour: 0.0
  backdrop: 0.0
  head_start: 0.0
  mix: 0.0
  images: null
statistics:
  divergence: l2
  carry: 0.9
jvp:
  kind: none
