"""TensorRT's explicit quantization, by its documentation."""

from deepinv.compression.quantization.targets.rules import Target

# TensorRT takes INT4 weights only beside float activations.
RULES = Target(is_symmetric=True, fuses_outputs=False, dense_bits=8, weight_bits=(8,))
