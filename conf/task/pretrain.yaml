name: pretrain
data: /usr/share/datasets/fashion-mnist # Debian's dataset-fashion-mnist, or any folder with its files
steps: 3750
batch_size: 128 # over all ranks
lr: 0.006 # the peak of AdamW's schedule
weight_decay: 0.05
shift: 0.04 # images move by up to this share of their size
flip: true # mirror half of the images
