source: generator
width: 32 # the generator's channels
lr: 0.01
latent_lr: 0.3
meta_lr: 0.0 # above 0, each batch starts from meta-learned weights instead of the last ones
terms: # described in docs/inversion.md
  statistics: { weight: 3.0, layers: sum }
  class: { weight: 0.5, margin: 0.0 }
  disagreement: { weight: 0.2, form: kl, temperature: 1.0 }
  total_variation: { weight: 0.0, form: scale_free }
  image_norm: { weight: 0.0, form: scale_free }
  jvp: { weight: 0.0 }

# The rounds of task=distill. Other tasks have task.steps and task.batch_size instead.
every: 16 # student steps between rounds; a round adds one batch to the pool
steps: 16 # Adam steps in a round, on fresh latents and the generator
warmup_rounds: 1 # rounds before the first, whose images are not kept
batch_size: 64 # over all ranks
