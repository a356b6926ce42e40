# The source and weights of DeepInversion (Yin et al. 2020). experiment=deepinversion adds the rest.
source: plain_pixels
lr: 0.25
stages: [[0.5, 2], [1.0, 1]] # a scale, and its share of the steps
min_size: 1
terms: # described in docs/inversion.md
  statistics: { weight: 0.01, layers: sum }
  class: { weight: 1.0, margin: 0.0 }
  disagreement: { weight: 0.0, form: kl, temperature: 1.0 }
  total_variation: { weight: 1.0e-4, form: published }
  image_norm: { weight: 1.0e-5, form: published }
  jvp: { weight: 0.0 }

# The rounds of task=distill. Other tasks have task.steps and task.batch_size instead.
every: 50 # student steps between rounds; a round adds one batch to the pool
steps: 3000 # Adam steps in a round
warmup_rounds: 0
batch_size: 64 # over all ranks
