# @package _global_
# ResNet-34 to ResNet-18 on CIFAR-10. The plan sizes the batches, the rate and the synthesis for the
# GPUs that it finds. Its accuracy is unmeasured. Bring the teacher:
# torchrun --nproc_per_node=8 train.py experiment=cifar10_8gpu model.weights=resnet34.pth
defaults:
  - override /task: distill
  - override /model: custom
  - override /student: custom

model:
  factory: deepinv.models.cifar:resnet34
  input_size: [3, 32, 32]
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
  classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
student:
  factory: deepinv.models.cifar:resnet18
task:
  effort: 6 # 30,000 steps
  inherit: false
