"""TensorRT's explicit quantization, by its documentation."""

from deepinv.compression.quantization.targets.rules import Target

RULES = Target(
    is_symmetric=True,
    fuses_outputs=False,
    dense_bits=8,
    weight_bits=(8,),  # it takes INT4 weights only beside float activations
    needs_fixed_size=True,  # trtexec builds for a size of 1 on every free axis
)
