# @package _global_
# ResNet-50 to a ResNet-50 from random weights. Its accuracy is unmeasured.
# torchrun --nproc_per_node=8 train.py experiment=imagenet_8gpu eval.data=imagenet/val
defaults:
  - override /task: distill
  - override /model: timm
  - override /student: timm
  - override /synthesis: fields

model:
  name: resnet50.a1_in1k
student:
  name: resnet50
synthesis:
  batch_size: 512
  steps: 64
  every: 64
task:
  steps: 100000
  batch_size: 512
  lr: 0.004
  inherit: false
  head_start: 0.02
  temperature: 3.0
  shift: 0.125
  pool_size: 32768 # 20 GB on each GPU
eval:
  every: 5000
