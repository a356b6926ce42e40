name: distill
steps: 2500 # student updates; the schedule scales to it
batch_size: 64 # over all ranks
micro_batch: null # the most images that synthesis passes through the teacher at once on a rank
lr: 0.01 # the peak of AdamW's schedule
weight_decay: 0.02
temperature: 6.0
shift: 0.04 # images move by up to this share of their size, in synthesis too
flip: true # mirror half of the images, in synthesis too
mix: 0.5 # each image is blended with up to this much of another
feature_weight: 0.0 # for student=pruned: the weight of matching features as well as logits
images: null # make this many before the first step, and no more. null: a batch every synthesis.every
pool_size: 16384 # the latest images to keep
min_fidelity: null # from 0 to 100: a result below it is saved, and the job exits with 3
control: none # noise, pink or real: a labelled control, which trains on those instead
data: null # real images for the real control: a folder, or the train IDX files
