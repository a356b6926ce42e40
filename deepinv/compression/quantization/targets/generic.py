"""Every layer in integers, as NPUs and Arm processors want, in a form that any runtime loads."""

from deepinv.compression.quantization.targets.rules import Target

# Without VNNI, x86 adds pairs of products in INT16, which holds 2 x 255 x 64 and no more.
RULES = Target(is_symmetric=False, fuses_outputs=True, dense_bits=7, weight_bits=(4, 8))
