# The teacher with whole channels removed. pairing/distill-pruned.yaml has its training settings.
defaults:
  # A choice with no file, which task=quantize takes as its recipe.
  - optional /shared_recipe@_global_.shared_recipe: pruning
  - override /synthesis@_global_.synthesis: pruning

source: pruned
pretrained: false
ratio: 0.3 # the share of multiply-accumulates to remove
