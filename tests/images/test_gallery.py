"""The selection of images that a run shows."""

import torch

from deepinv.images.gallery import Gallery


def test_a_gallery_stays_small():
    gallery = Gallery([str(label) for label in range(1000)])
    pixels = torch.zeros(1, 3, 300, 900, dtype=torch.uint8).expand(500, -1, -1, -1)
    for _ in range(5):
        gallery.add(pixels, torch.arange(500))
    assert len(gallery) == 100 and not gallery.room_for(torch.arange(500))
    assert max(gallery.grid().size) < 2000
