name: inspect
data: null # a folder of images, with or without class folders. null: eval.data
batch_size: 64 # over all ranks
micro_batch: null # the most images that a rank passes through the model at once
