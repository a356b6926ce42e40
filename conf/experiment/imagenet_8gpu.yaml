# @package _global_
# ResNet-50 to a ResNet-50 from random weights. The plan sizes the batches, the rate and the
# synthesis for the GPUs that it finds. Its accuracy is unmeasured.
# torchrun --nproc_per_node=8 train.py experiment=imagenet_8gpu eval.data=imagenet/val
defaults:
  - override /task: distill
  - override /model: timm
  - override /student: timm

model:
  name: resnet50.a1_in1k
student:
  name: resnet50
task:
  inherit: false # or the student would start as a copy of its teacher
  temperature: 3.0
eval:
  every: 5000
