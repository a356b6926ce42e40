"""The forms of QDQ file that runtimes accelerate."""

from typing import NamedTuple


class Target(NamedTuple):
    """What a runtime asks of a file.

    ``is_symmetric``: activations are INT8 with a zero point of 0, not UINT8 with any.
    ``fuses_outputs``: an integer kernel needs a quantizer on its output, and an INT32 bias.
    ``dense_bits``: the bits that 8-bit weights may use outside depthwise convolutions.
    """

    is_symmetric: bool
    fuses_outputs: bool
    dense_bits: int
    weight_bits: tuple[int, ...]


TARGETS = {
    # Without VNNI, x86 adds pairs of products in INT16, which holds 2 x 255 x 64 and no more.
    "generic": Target(is_symmetric=False, fuses_outputs=True, dense_bits=7, weight_bits=(4, 8)),
    # TensorRT takes INT4 weights only beside float activations.
    "tensorrt": Target(is_symmetric=True, fuses_outputs=False, dense_bits=8, weight_bits=(8,)),
}
