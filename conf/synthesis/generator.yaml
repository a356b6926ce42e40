every: 25 # student steps between rounds; a round adds one batch to the pool
steps: 16 # Adam steps in a round, on fresh latents and the generator
warmup_rounds: 1 # rounds before the first, whose images are not kept
batch_size: 64 # over all ranks
width: 32 # the generator's channels
lr: 0.01
latent_lr: 0.3
terms:
  statistics:
    weight: 3.0
  class:
    weight: 0.5
  disagreement:
    weight: 0.2
