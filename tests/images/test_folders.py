"""Folders of images as people keep them."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from deepinv.errors import UserError
from deepinv.images.labels import folder_name, match_folders
from deepinv.images.loading import read_eval_images, read_images
from deepinv.models.image_model import ImageModel
from deepinv.models.sources.preprocessing import Framing
from tests import kinds
from tests.commands import built_model, cpu_context, save
from tests.reference import close

CLASSES = ["tench", "crane", "Crème brûlée", "T-shirt/top", "crane", "sea lion"]
CLASSES += [f"thing {letter}" for letter in "abcdef"]
IDS = [f"n0144076{index}" for index in range(10)]
AWKWARD = ["../../up", "a/b\\c", "<script>alert(1)</script>", "Crème brûlée", "..", "", "CON"]
AWKWARD += ["日本" * 90, "$x^$", "a\nb\0"]


def read(folder, size=(3, 4, 6), classes=CLASSES, **framing):
    model = ImageModel(torch.nn.Identity(), size, [0.0], [1.0], classes, Framing(**framing))
    data = read_images("eval_data", folder, "t10k", model, cpu_context())
    return data.read(range(len(data.labels))), data.labels.tolist()


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["10", "2", "005"], [10, 2, 5]),
        (["n01440765", "N01440761", "n01440760-tench"], [5, 1, 0]),
        (["Sea_Lion", "TENCH", "t-shirt_top", "creme-brulee"], [5, 0, 3, 2]),
        (["Cre\u0300me bru\u0302le\u0301e", "sea lion, seal"], [2, 5]),
        ([" 0", "1 ", "Label_2", "\uff13"], [0, 1, 2, 3]),
        (["004_crane", "class_1", "5-sea-lion"], [4, 1, 5]),
        (["1_tench", "5 crane", "12. thing f"], [0, 4, 11]),
    ],
)
def test_folder_names(folders, labels):
    assert match_folders(folders, CLASSES, lambda: IDS) == labels


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["crane"], r"crane could be class 1 \(crane\) or 4"),
        (["1_tench"], "1_tench could be class 1"),
        (["tench", "dog"], "none of the model's 12 classes: dog"),
        ([str(number) for number in range(1, 13)], "classes: 12"),
        (["n09999999"], "n09999999"),
    ],
)
def test_folder_names_that_do_not_settle_it(folders, message):
    with pytest.raises(UserError, match=message):
        match_folders(folders, CLASSES, lambda: IDS)


def test_a_model_with_no_class_names(capsys):
    assert match_folders(["dog", "cat"], "01", list) == [1, 0]
    assert "sorted order" in capsys.readouterr().err
    with pytest.raises(UserError, match="letter case"):
        match_folders(["Dog", "cat"], "01", list)
    with pytest.raises(UserError, match="class_names"):
        match_folders(["dog", "cat"], "012", list)


def test_folders_that_training_may_have_counted_otherwise(capsys):
    numbers = [str(index) for index in range(12)]
    assert match_folders(numbers, numbers, list) == list(range(12))
    assert "ImageFolder" in capsys.readouterr().err
    assert match_folders(["001.Albatross", "002.Auklet"], numbers, list) == [1, 2]
    assert "from 0" in capsys.readouterr().err
    with pytest.raises(UserError, match="Train, val"):
        match_folders(["Train", "val"], "01", list)


def scored(folder, *files):
    for name in files:
        save(folder / name)
    model = ImageModel(torch.nn.Identity(), (3, 4, 6), [0.0], [1.0], CLASSES)
    return read_eval_images(folder, model, cpu_context()).labels.tolist()


@pytest.mark.parametrize("inside", ["images", "Images", "val", "data/data", "set/test/images"])
def test_class_folders_inside_other_folders(tmp_path, inside):
    assert scored(tmp_path, f"{inside}/sea lion/a.png", f"{inside}/tench/a.png") == [0, 5]


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        ("images/tench/a.png masks/tench/a.png preview.png", [0]),
        ("tench/images/a.png", [0]),
        ("images/val2017/a.png images/val2017/b.png", [-1, -1]),
        ("VOC/JPEGImages/a.png VOC/SegmentationClass/a.png", [-1]),
    ],
)
def test_the_layouts_of_data_sets(tmp_path, files, labels):
    assert scored(tmp_path, *files.split()) == labels


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("images/train/tench/a.png images/val/tench/a.png", "train, val"),
        ("1/tench/a.png 1/5/a.png", "both .*1 and the folders in it name classes"),
        ("images/a.png tench/a.png", "none of the model's 12 classes: images"),
    ],
)
def test_layouts_that_do_not_settle_it(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        scored(tmp_path, *files.split())


@pytest.mark.parametrize("folders", [("n09", "n01"), ("tench", "cock"), ("0", "1")])
def test_a_class_file_with_wordnet_ids(tmp_path, folders):
    lines = "n09000000 tench, Tinca tinca", "n01000000 cock", "n02000000 hen", "n03000000 kite"
    (tmp_path / "synsets.txt").write_text("\n".join(lines))
    for label, name in enumerate(folders):
        name = name.ljust(9, "0") if name[0] == "n" else name
        save(tmp_path / name / "a.png", Image.new("L", (12, 8), label))
    source = "model=custom", "model.factory=tests.kinds:build", *kinds.OVERRIDES
    model = built_model(*source, f"model.classes={tmp_path}/synsets.txt")
    assert model.classes == ("tench, Tinca tinca", "cock", "hen", "kite")
    data = read_eval_images(tmp_path, model, cpu_context())
    assert data.read([0, 1])[:, 0, 0, 0].tolist() == data.labels.tolist() == [0, 1]


def test_imagenet_ids(tmp_path):
    pytest.importorskip("timm")
    for name in ("n01443537", "n15075141"):
        save(tmp_path / name / "a.JPEG")
    assert read(tmp_path, classes=[str(index) for index in range(1000)])[1] == [1, 999]


@pytest.mark.parametrize("classes", [AWKWARD, CLASSES, ["3", "0", "1"], ["1_a", "a", "0_a"]])
def test_our_folder_names_are_safe_and_read_back(tmp_path, classes):
    for label in range(len(classes)):
        name = folder_name(label, classes)
        assert name.replace("_", "").isalnum()
        save(tmp_path / name / "a.png", Image.new("L", (6, 4), label))
    pixels, labels = read(tmp_path, classes=classes)
    assert pixels[:, 0, 0, 0].tolist() == labels == list(range(len(classes)))


def test_every_kind_of_file_gives_the_same_pixels(tmp_path):
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    upright, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    for name, mode in [("a.PNG", "L"), ("b.png", "RGBA"), ("c.Gif", "P"), ("d.TIF", "CMYK")]:
        save(tmp_path / "tench" / name, upright.convert(mode))
    save(tmp_path / "tench" / "deeper" / "e.bmp", upright.convert("RGB"))
    save(tmp_path / "tench" / "f.png", upright.rotate(90, expand=True), exif=turned)
    save(tmp_path / "tench" / "g.png", Image.fromarray(grey.astype(np.uint16) * 257))
    strays = ["tench/Thumbs.db", "tench/._a.png", "ubyte.txt", "__MACOSX/a.png", ".git/a.png"]
    for stray in (*strays, "tench/@eaDir/a.png", "$RECYCLE.BIN/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("not an image")
    save(tmp_path / "preview.png")
    (tmp_path / "empty").mkdir()
    (tmp_path / "tench" / "loop").symlink_to(tmp_path)
    for channels in (1, 3):
        pixels, labels = read(tmp_path, (channels, 4, 6))
        assert labels == [0] * 7
        close(pixels, torch.tensor(grey).expand(7, channels, 4, 6), 0)


def test_a_photograph_is_stretched_for_a_model_that_stretches(tmp_path):
    image = Image.new("L", (400, 200))
    image.paste(255, (0, 0, 100, 200))
    save(tmp_path / "tench" / "a.png", image)
    assert read(tmp_path, (1, 20, 20), is_stretched=True)[0].float().mean() == pytest.approx(
        255 / 4, abs=2
    )


def test_a_photograph_is_scaled_and_cropped_at_the_centre(tmp_path):
    image = Image.new("L", (400, 200))
    image.paste(255, (135, 35, 265, 165))
    save(tmp_path / "tench" / "a.png", image)
    assert read(tmp_path, (1, 20, 20), crop=0.5)[0].min() == 255
    assert read(tmp_path, (1, 20, 20))[0].float().mean() == pytest.approx(255 * 0.65**2, abs=2)


GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 11


def save_deep_colour(path, values):
    """A PNG of 16 bits for each of three colours, which Pillow cannot write."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (*chunks, b"IEND"))))


def test_files_of_more_than_8_bits(tmp_path):
    wide = GREY.astype(np.uint16) * 257
    files = {
        "a.tif": GREY / np.float32(255),
        "b.tif": GREY.astype(np.float32),
        "c.tif": wide.astype(">u2"),
        "d.tif": wide.astype(np.int32),
        "e.pgm": wide.astype(np.int32),
    }
    for name, values in files.items():
        save(tmp_path / "tench" / name, Image.fromarray(values))
    save_deep_colour(tmp_path / "tench" / "f.png", wide)
    close(read(tmp_path)[0], torch.tensor(GREY).expand(6, 3, 4, 6), 0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (GREY.astype(np.uint16), "0 to 253"),
        (GREY.astype(np.uint16) * 16, "0 to 4048"),
        (GREY.astype(np.uint16) * 64, "0 to 16192"),
        (GREY.astype(np.int32) * 1000, "0 to 253000"),
        (GREY / np.float32(126.5) - 1, "-1 to 1"),
        (GREY / np.float32(25.3), "0 to 10"),
        (GREY * np.float32("nan"), "nan to nan"),
    ],
)
def test_values_that_do_not_say_what_is_white(tmp_path, values, message):
    save(tmp_path / "tench" / "a.tif", Image.fromarray(values))
    save(tmp_path / "tench" / "b.png")
    with pytest.raises(UserError, match=f"a.tif: its values run from {message},"):
        read(tmp_path)


def test_12_bit_colours_and_a_dark_picture_among_bright_ones(tmp_path):
    save_deep_colour(tmp_path / "tench" / "a.png", GREY.astype(np.uint16) * 16)
    with pytest.raises(UserError, match="from 0 to 4095"):
        read(tmp_path)
    save(tmp_path / "tench" / "b.png", Image.fromarray(GREY.astype(np.uint16) * 257))
    assert read(tmp_path)[0].amax((1, 2, 3)).tolist() == [15, 253]
