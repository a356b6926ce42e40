defaults:
  - override /synthesis@_global_.synthesis: ${oc.select:shared_recipe,calibration}

name: quantize
weight_bits: 8 # or 4. The first and the last layer keep 8
activation_bits: 8
target: generic # ONNX Runtime and OpenVINO on any x86 processor, or tensorrt
recovery: { steps: auto, batch_size: auto } # with student=pruned: its training, as in task=distill
min_fidelity: null # from 0 to 100: a result below it is saved, and the job exits with 3
control: none # noise, pink or real: a labelled control, which calibrates on those instead
data: null # real images for the real control

# The calibration images, as in task=invert.
images: auto # 64, or 128 for 4-bit weights
classes: null
steps: auto # 32, or 96 for 4-bit weights
batch_size: 16
micro_batch: null
shift: 0.1
flip: true
