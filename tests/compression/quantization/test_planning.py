"""The search for sensitive tensors."""

import pytest

from deepinv.compression.quantization.planning import worst_tensors


@pytest.mark.parametrize("depth", [40, 400])
def test_the_worst_tensors_are_found_in_a_bounded_number_of_passes(depth):
    losses, passes = {str(i): 0.1 / depth for i in range(depth)} | {"3": 1, "31": 2}, []

    def loss(names):
        passes.append(names)
        return sum(losses[name] for name in names)

    assert worst_tensors(list(losses), loss, threshold=0.3) == ["31", "3"]
    assert len(passes) <= 28
