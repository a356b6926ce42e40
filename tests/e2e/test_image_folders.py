"""Jobs on folders of images, and ``task=inspect``."""

import pytest
import torch
from PIL import Image

from deepinv import load_statistics
from deepinv.images.folders import to_picture
from deepinv.images.idx import read_idx
from deepinv.images.loading import read_images
from deepinv.models import fashion
from deepinv.models.image_model import ImageModel
from tests import reference
from tests.commands import FEW, INVERT, SMALL, cpu_context, save, saved_images, summary, train
from tests.networks import teacher
from tests.reference import close

CLASSES = ["tench", "crane", "Crème brûlée", "T-shirt/top", "crane", "sea lion"]
CLASSES += [f"thing {letter}" for letter in "abcdef"]


def read(folder, size=(3, 4, 6), classes=CLASSES):
    model = ImageModel(torch.nn.Identity(), size, [0.0], [1.0], classes)
    data = read_images("eval_data", folder, "t10k", model, cpu_context())
    return data.read(range(len(data.labels))), data.labels.tolist()


@pytest.fixture
def photos(tmp_path):
    """The images of ``idx_folder`` as PNG files, in folders named by class."""
    images, labels = read_idx(fashion.TEST_IMAGES, "t10k")
    for index in range(40):
        name = fashion.CLASSES[labels[index]].replace("/", "_").upper()
        save(tmp_path / "photos" / name / f"{index}.png", to_picture(images[index]))
    return tmp_path / "photos"


def test_files_score_and_train_like_idx(photos, idx_folder, tmp_path):
    for name, scored, seen in (("files", photos, idx_folder), ("packed", idx_folder, idx_folder)):
        train(
            tmp_path / name, *SMALL, "task.control=real", f"task.data={seen}", f"eval.data={scored}"
        )
    train(tmp_path / "trained", *SMALL, "task.control=real", f"task.data={photos}")
    assert summary(tmp_path / "trained")["eval_images"] == FEW - 40
    files, packed = summary(tmp_path / "files"), summary(tmp_path / "packed")
    assert (files["eval_images"], files["teacher_accuracy"]) == (40, packed["teacher_accuracy"])


def check_stops(folder, *overrides):
    with pytest.raises(SystemExit):
        train(folder, *overrides)


def test_an_unreadable_image_is_named_before_any_work(photos, refused, ranks, tmp_path):
    path = next(photos.glob("TROUSER/*"))
    path.write_bytes(path.read_bytes()[:60])
    refused(f"eval.data: cannot read {path}", *INVERT, f"eval.data={photos}")
    ranks.run(check_stops, tmp_path / "run", *INVERT, f"eval.data={photos}")
    strict = "task=inspect", "task.max_unreadable=0", f"task.data={photos}"
    ranks.run(check_stops, tmp_path / "late", *strict)


def test_folders_that_cannot_score(photos, refused, tmp_path):
    refused("have no labels", "task=pretrain", f"task.data={photos}/BAG")
    (tmp_path / "empty").mkdir()
    refused("neither image files nor IDX", f"eval.data={tmp_path}/empty")


@pytest.mark.parametrize("batch_size", [1, 7, 43])
def test_inspect_measures_the_whole_folder(photos, ranks, tmp_path, batch_size):
    (photos / "BAG").rename(photos / "not a class")
    overrides = ["task=inspect", f"task.data={photos}", f"task.batch_size={batch_size}"]
    train(tmp_path / "one", *overrides, "precision=fp64")
    ranks.run(train, tmp_path / "three", *overrides, "precision=fp64", "task.micro_batch=4")
    model, images = teacher().double(), read_idx(fashion.TEST_IMAGES, "t10k").images[:40]
    moments, gaps = reference.statistics(model.network, lambda _: model(images.double() / 255))
    for run in (tmp_path / "one", tmp_path / "three"):
        close({name: tuple(one) for name, one in load_statistics(run).items()}, moments)
        close(summary(run)["gaps"], {name: gap.item() for name, gap in gaps.items()})


def test_inspect_shows_wrong_preprocessing(tmp_path):
    train(tmp_path / "right", "task=inspect")
    train(tmp_path / "wrong", "task=inspect", "model.mean=[0]", "model.std=[1]")
    assert summary(tmp_path / "wrong")["gap"] > 5 * summary(tmp_path / "right")["gap"]


def test_inversion_aims_at_inspected_moments(tmp_path):
    save(tmp_path / "bright" / "a.png", Image.effect_noise((28, 28), 20).point(lambda v: v + 70))
    train(tmp_path / "seen", "task=inspect", f"task.data={tmp_path}/bright")
    aim, short = (
        f"statistics.targets={tmp_path}/seen",
        ["task.steps=60", "task.images=4", "log_every=60"],
    )
    train(tmp_path / "plain", *INVERT, *short)
    train(tmp_path / "aimed", *INVERT, *short, aim)
    aimed, plain = (saved_images(tmp_path / name)[0].float().mean() for name in ("aimed", "plain"))
    assert aimed > plain + 20
    train(tmp_path / "again", "task=inspect", f"task.data={tmp_path}/aimed", aim)
    close(summary(tmp_path / "again")["gaps"], summary(tmp_path / "aimed")["gaps"], 1e-3)
