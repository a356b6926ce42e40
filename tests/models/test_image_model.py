import pytest
from torch import nn

from deepinv.models.image_model import ImageModel


@pytest.mark.parametrize(
    ("channels", "mean", "std", "is_bgr", "text"),
    [
        (3, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], False, "RGB from -2.12 to 2.64"),
        (3, [0.5], [0.5], True, "BGR from -1 to 1"),
        (1, [0.0], [1 / 255], False, "grey from 0 to 255"),
        (4, [0.0], [1.0], False, "4 channels from 0 to 1"),
    ],
)
def test_the_input_range_in_words(channels, mean, std, is_bgr, text):
    model = ImageModel(nn.Identity(), (channels, 8, 8), mean, std, (), is_bgr=is_bgr)
    assert model.input_range_text == text
