defaults:
  - override /synthesis@_global_.synthesis: pixels

name: invert
images: 32 # in all
classes: null # indices or names, which take turns. null: all, in an order drawn from the seed
steps: auto # per batch; the schedule scales to it. auto: 190, or 500 for a model without statistics
effort: 1.0 # multiplies the steps if they are auto
batch_size: 32 # over all ranks
micro_batch: null # the most images that a rank passes through the model at once
shift: 0.1 # images move by up to this share of their size
flip: true # mirror half of the images
