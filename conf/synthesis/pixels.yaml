source: pixels
lr: 0.15
final_lr: auto # as a share of lr. auto, here and below: by the model, as docs/inversion.md says
momentum: auto # Adam's first beta
weight_decay: 0.3
start: 0.0 # the contrast of the random colour field that each image starts from. 1: a photograph's
window: 2.5 # how strongly the border is hidden at first, so that objects form near the centre
vary_small: true # below 224 pixels, raise start, and lower window and the class term, for variety
large: null # calibration: above 64 pixels, its keys replace those that are as fields.yaml has them
stages: auto # pairs of a scale and its share of the steps, as in [[0.5, 0.8], [1.0, 0.2]]
min_size: 96 # no stage has a shorter side, unless the images do
zoom: 0.2 # a view loses up to this share of each side
rotation: 0.2 # in radians
colour: 0.3 # contrast changes by up to this share, and the tint with it
noise: 0.08 # its standard deviation
terms: # described in docs/inversion.md
  statistics: { weight: 32.0, layers: mean }
  class: { weight: 1.0, margin: 12.0 }
  disagreement: { weight: 0.0, form: kl, temperature: 1.0 }
  total_variation: { weight: 6.0, form: scale_free }
  image_norm: { weight: 20.0, form: scale_free }
  jvp: { weight: 0.0 }

# The rounds of task=distill. Other tasks have task.steps and task.batch_size instead.
every: 100 # student steps between rounds; a round adds one batch to the pool
steps: 60 # Adam steps in a round
warmup_rounds: 0
batch_size: 64 # over all ranks
