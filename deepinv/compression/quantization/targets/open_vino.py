"""OpenVINO on a CPU.

Its convolutions take their activation function and the next quantizer into one kernel. A quantizer
between a convolution and that function would only stand in the way.
"""

from deepinv.compression.quantization.targets import generic

RULES = generic.RULES._replace(fuses_outputs=False)
