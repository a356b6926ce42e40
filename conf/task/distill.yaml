name: distill
steps: auto # student updates; the schedule scales to it. auto, here and below: from the teacher's size
effort: 1.0 # multiplies the steps and images that are auto
batch_size: auto # over all ranks
micro_batch: null # the most images that synthesis passes through the teacher at once on a rank
optimizer: muon # for weight matrices, with AdamW for the rest. Or adamw for all
lr: 0.02 # the peak of the schedule
weight_decay: 0.05
autocast: true # whether precision=auto may choose bf16
inherit: auto # start from the teacher's weights where shapes allow. auto: if the student is untrained
temperature: 6.0
feature_weight: 150.0 # of matching the teacher's feature maps as well as its outputs
shift: auto # images move by up to this share of their size, in synthesis too
flip: true # mirror half of the images, in synthesis too
colour: 0.3 # the student sees contrast change by up to this share, and the tint with it
mix: 0.5 # each image is blended with up to this much of another
backdrop: auto # the share of images that are then cut out, and set on a plain background
images: null # make this many before the first step, and no more. null: a batch every synthesis.every
head_start: 0.25 # with images=null, the share of the batches that is made before the first step
pool_size: 16384 # the latest images to keep
min_fidelity: null # from 0 to 100: a result below it is saved, and the job exits with 3
control: none # noise, pink or real: a labelled control, which trains on those instead
data: null # real images for the real control: a folder, or the train IDX files
