"""The report's table of the images on which two models differ most."""

import pytest
import torch

from deepinv.evaluation.fidelity import Example
from deepinv.models.outputs.kind import Shown
from deepinv.reporting.changes import changes

CLASSES = ["cat", "dog", "fox"]
GREY = (100, 100, 100)


def row_of(before, after):
    pixels = torch.full((3, 8, 8), GREY[0], dtype=torch.uint8)
    (row,) = changes([Example(pixels, before, after)], CLASSES)
    return row


@pytest.mark.parametrize(
    ("before", "after", "captions"),
    [
        (
            Shown(labels=[0], confidence=0.974),
            Shown(labels=[2], confidence=0.41),
            ["cat, 97% sure", "fox, 41% sure"],
        ),
        (Shown(labels=[0, 1]), Shown(labels=[]), ["cat, dog", "nothing"]),
        (Shown(symbols=[1, 0]), Shown(symbols=[]), ["“dogcat”", "“”"]),
        (
            Shown(values=[31.41592, -0.002]),
            Shown(values=[float(value) for value in range(9)]),
            ["31.42, -0.002", "0, 1, 2, 3, 4, 5, 6, 7, …"],
        ),
    ],
)
def test_answers_in_words_stand_beside_one_picture(before, after, captions):
    image, *answers = row_of(before, after)
    assert image.picture.getpixel((0, 0)) == GREY
    assert answers == [(None, caption) for caption in captions]


def test_boxes_are_drawn_on_a_picture_for_each_model():
    found = Shown(boxes=torch.tensor([[0.0, 0.0, 4.0, 4.0, 0.9, 0.0]]))
    row = row_of(found, Shown(boxes=torch.zeros(0, 6)))
    assert [panel.picture.getpixel((0, 0)) for panel in row] == [GREY, (255, 0, 0), GREY]
    assert [panel.caption for panel in row] == ["", "cat 0.90", "nothing"]
