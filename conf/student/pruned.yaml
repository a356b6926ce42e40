# The teacher with whole channels removed. pairing/distill-pruned.yaml has its training settings.
defaults:
  - override /synthesis@_global_.synthesis: pruning

source: pruned
pretrained: false
ratio: 0.3 # the share of multiply-accumulates to remove
