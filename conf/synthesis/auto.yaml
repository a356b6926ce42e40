# Distillation's recipe follows from the teacher's input: fields.yaml from 32 pixels up, and
# generator.yaml for smaller images. A key that is set here changes that recipe.
source: auto
lr: null
terms:
  statistics: { weight: null, layers: null }
  class: { weight: null, margin: null }
  disagreement: { weight: null, form: null, temperature: null }
  total_variation: { weight: null, form: null }
  image_norm: { weight: null, form: null }
  jvp: { weight: null }
every: null
steps: null
warmup_rounds: null
batch_size: null

# Setting one of these chooses the generator, whatever the size.
width: null
latent_lr: null
meta_lr: null
