defaults:
  - override /student@_global_.student: none

name: ntk
data: null # a folder of images, or the run folder of a task=invert. null: eval.data
images: 1000 # at most; of a larger folder, evenly spaced ones
kind: trace # what is saved: trace (N, N), diagonal (N, N, classes) or full (N, N, classes, classes)
classes: null # the logits to differentiate, as indices or names. null: all
micro_batch: null # the most images whose Jacobian a rank holds at once. null: about 1.3 GB of them
