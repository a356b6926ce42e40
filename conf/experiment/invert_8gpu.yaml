# @package _global_
# torchrun --nproc_per_node=8 train.py experiment=invert_8gpu: ten images of each ImageNet class.
defaults:
  - override /task: invert
  - override /model: timm

model:
  name: resnet50.a1_in1k
task:
  images: 10000
