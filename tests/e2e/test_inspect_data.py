"""``task=inspect`` on shards, on folders with unreadable files, and against a saved monitor."""

import gzip
import tarfile
import threading
from io import BytesIO
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from webdataset import TarWriter

import deepinv
from deepinv.evaluation.image_evaluator import ImageEvaluator
from deepinv.images import shard_stream
from deepinv.images.folders import ImageFolder
from deepinv.images.shards import read_shard
from tests import kinds, resuming
from tests.commands import summary, train
from tests.inspecting import JOB, MODEL, check_moments, encoded, lines, normalised, pictures, write
from tests.reference import close

IMAGES = pictures(23, seed=1)
LABELS = [index % 3 for index in range(23)]


def write_shards(folder, images, sizes, labels=LABELS):
    folder.mkdir()
    for number, indices in enumerate(np.split(np.arange(len(images)), np.cumsum(sizes)[:-1])):
        with TarWriter(str(folder / f"part-{number}.tar")) as shard:
            for index in indices:
                sample = {"png": encoded(images[index]), "cls": labels[index], "txt": "a caption"}
                shard.write({"__key__": f"{index:03d}", **sample})
    return folder


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", IMAGES, [9, 1, 6, 7])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The run folder of a job that learned a monitor, beside its reference and its data."""
    root = tmp_path_factory.mktemp("recorded")
    trusted, dark = write(root / "trusted", pictures(60, 0)), write(root / "dark", IMAGES // 2)
    train(root / "run", *JOB, f"task.data={dark}", f"task.reference={trusted}", "task.window=4")
    return root / "run"


@pytest.mark.parametrize(
    ("pattern", "count"), [("", 23), ("/part-{0..2}.tar", 16), ("/*.tar", 23), ("/part-0.tar", 9)]
)
def test_shards_by_folder_pattern_or_name(pattern, count, shards, tmp_path):
    train(tmp_path / "run", *JOB, f"task.data={shards}{pattern}")
    check_moments(tmp_path / "run", IMAGES[:count])
    assert summary(tmp_path / "run")["images"] == count


def check_reads_its_own(run, job):
    with mock.patch.object(shard_stream, "read_shard", wraps=read_shard) as reader:
        train(run, *job)
    read = [call.args[0].name for call in reader.call_args_list]
    assert read == [["part-0.tar", "part-3.tar"], ["part-1.tar"], ["part-2.tar"]][dist.get_rank()]


def test_shards_resume_on_other_ranks_which_read_only_their_own(shards, recorded, ranks, tmp_path):
    job = [*JOB, f"task.data={shards}", "task.by_class=true", f"task.reference={recorded}"]
    assert not resuming.cut_off(tmp_path / "cut", job, 1)
    ranks.run(check_reads_its_own, tmp_path / "cut", job)
    check_moments(tmp_path / "cut", IMAGES)
    loader = [(normalised(IMAGES), LABELS)]
    expected = deepinv.record_statistics(kinds.build().double(), loader, by_class=True)
    close(deepinv.load_statistics(tmp_path / "cut").classes, expected.classes)
    train(tmp_path / "whole", *job)
    close(*(summary(tmp_path / name)["drift"]["scores"] for name in ("cut", "whole")))


@pytest.mark.parametrize("kind", ["shards", "files"])
def test_a_resumed_job_by_class_is_the_same_bit_for_bit(kind, shards, recorded, tmp_path):
    for label in range(3):
        write(tmp_path / "files" / str(label), IMAGES[label::3])
    (tmp_path / "files/1/broken.png").touch()
    job = [*JOB, "precision=fp32", f"task.data={tmp_path / kind}", "task.by_class=true"]
    job += [f"task.reference={recorded}"]
    train(tmp_path / "whole", *job)
    for _ in range(2):
        assert not resuming.cut_off(tmp_path / "cut", job, 2)
    train(tmp_path / "cut", *job)
    assert resuming.results(tmp_path / "cut") == resuming.results(tmp_path / "whole")


def test_shards_that_are_sorted_by_class_have_not_drifted(tmp_path):
    def two_kinds(count, seed):
        return np.concatenate([pictures(count, seed), pictures(count, seed + 1, top=100)])

    trusted = write(tmp_path / "trusted", two_kinds(60, 0))
    shards = write_shards(tmp_path / "shards", two_kinds(48, 2), [48, 48], [0] * 96)
    job = [*JOB, "task.batch_size=16", "task.window=16"]
    job += [f"task.data={shards}", f"task.reference={trusted}"]
    with mock.patch("deepinv.jobs.tasks.inspect.sample_size", return_value=64):
        train(tmp_path / "mixed", *job)
    train(tmp_path / "in order", *job, "task.shuffle=false")
    mixed, in_order = (summary(tmp_path / name)["drift"] for name in ("mixed", "in order"))
    assert (len(mixed["scores"]), mixed["alarms"], in_order["alarms"]) == (4, 0, 6)


def test_damaged_shards_give_what_they_have_and_are_named(tmp_path):
    shards = write_shards(tmp_path / "shards", IMAGES, [5, 5, 5, 5, 3])
    with tarfile.open(shards / "part-0.tar") as archive:
        fourth = archive.getmember("003.cls").offset
    contents = [(shards / f"part-{number}.tar").read_bytes() for number in range(4)]
    (shards / "part-0.tar").write_bytes(contents[0][:fourth])  # which tarfile takes for the end
    (shards / "part-1.tar").write_bytes(contents[1][:fourth] + b"x" + contents[1][fourth + 1 :])
    (shards / "part-2.tar").write_bytes(contents[2].replace(encoded(IMAGES[10])[:60], bytes(60)))
    (shards / "part-3.tar").rename(shards / "part-3.tgz").write_bytes(gzip.compress(contents[3]))
    (shards / "part-5.tar").write_text("not found")
    train(tmp_path / "run", *JOB, f"task.data={shards}")
    check_moments(tmp_path / "run", np.delete(IMAGES, [3, 4, 8, 9, 10], 0))
    named = {line["file"] for line in lines(tmp_path / "run/unreadable.jsonl")}
    assert named == {"part-0.tar", "part-1.tar", "part-2.tar/010.png", "part-5.tar"}


def test_which_members_of_an_archive_are_images(tmp_path):
    names = ["./a.png", "./._a.png", "./a.jpg", "./a.mask.png", "./2020.1.png", "./2020.2.png"]
    with tarfile.open(tmp_path / "photos.tar", "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), BytesIO())
    found = [sample.name for sample in read_shard(tmp_path / "photos.tar")]
    assert found == ["./a.jpg", "./2020.1.png", "./2020.2.png"]


def test_a_changed_shard_is_refused(shards, tmp_path, capsys):
    assert not resuming.cut_off(tmp_path / "run", [*JOB, f"task.data={shards}"], 1)
    (shards / "part-2.tar").write_bytes((shards / "part-3.tar").read_bytes())
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "run", *JOB, f"task.data={shards}")
    assert "what task.data holds has changed" in capsys.readouterr().err


def test_unreadable_files_are_skipped_counted_and_named(ranks, tmp_path, capsys):
    data, trusted = write(tmp_path / "data", IMAGES), write(tmp_path / "trusted", pictures(30, 0))
    (data / "000.png").write_bytes(encoded(IMAGES[0])[:100])  # the gallery takes the first too
    (data / "001.png").write_text("not found")
    (data / "link.png").symlink_to("nowhere.png")
    (trusted / "007.png").write_bytes(b"")
    job = [*JOB, f"task.data={data}", f"task.reference={trusted}", "task.window=4"]
    train(tmp_path / "one", *job, "task.batch_size=1")
    assert f"skipped a file of task.data: cannot read {data}/001.png" in capsys.readouterr().err
    ranks.run(train, tmp_path / "three", *job)
    for run in (tmp_path / "one", tmp_path / "three"):
        check_moments(run, IMAGES[2:])
        assert (summary(run)["images"], summary(run)["unreadable"]) == (21, 4)
        named = sorted(line["file"] for line in lines(run / "unreadable.jsonl"))
        assert named == ["000.png", "001.png", "007.png", "link.png"]


@pytest.mark.parametrize(("broken", "message"), [(8, "8 of 31 files"), (200, "55 of 78 files")])
def test_many_unreadable_files_stop_the_job(broken, message, tmp_path, capsys):
    data = write(tmp_path / "data", IMAGES)
    for index in range(broken):
        (data / f"broken{index}.png").touch()
    job = [*JOB, f"task.data={data}", "task.batch_size=13"]
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path / "run", *job)
    assert f"error: {message} of task.data are unreadable" in capsys.readouterr().err
    train(tmp_path / "run", *job, "task.max_unreadable=0.9")
    check_moments(tmp_path / "run", IMAGES)


@pytest.mark.parametrize("kind", ["shards", "files"])
def test_the_next_batch_is_decoded_during_the_forward_pass(kind, shards, tmp_path):
    write(tmp_path / "files", IMAGES)
    decode, add, is_decoded = ImageFolder._decode, ImageEvaluator.add, threading.Event()

    def noting(files, index):
        if files.paths[index].name == "005.png" and overlaps:  # after the batch of noise
            is_decoded.set()
        return decode(files, index)

    def waiting(evaluator, *batch):
        overlaps.append(is_decoded.wait(20 if overlaps else 0))
        add(evaluator, *batch)

    overlaps = []
    with (
        mock.patch.object(ImageFolder, "_decode", noting),
        mock.patch.object(ImageEvaluator, "add", waiting),
    ):
        train(tmp_path / "run", *JOB, f"task.data={tmp_path / kind}")
    assert overlaps[:2] == [False, True]


@pytest.mark.parametrize("name", ["", "monitor.safetensors"])
def test_a_saved_monitor_gives_the_scores_of_its_reference(name, recorded, tmp_path):
    job = [*JOB, f"task.data={recorded.parent}/dark", f"task.reference={recorded / name}"]
    for _ in ("at first", "when it has finished"):
        with pytest.raises(SystemExit, match="3"):
            train(tmp_path / "run", *job, "task.exit_on_drift=true")
    assert summary(tmp_path / "run")["drift"] == summary(recorded)["drift"]
    train(tmp_path / "run", *job)


def test_a_steady_folder_exits_with_0(recorded, tmp_path):
    job = [*JOB, f"task.data={write(tmp_path / 'same', IMAGES)}", f"task.reference={recorded}"]
    train(tmp_path / "run", *job, "task.exit_on_drift=true", "task.window=9")
    assert len(summary(tmp_path / "run")["drift"]["scores"]) == 5
    assert (
        "task.window=9: not used with a saved monitor" in summary(tmp_path / "run")["warnings"][0]
    )


def test_a_server_loads_the_monitor_that_a_job_wrote(recorded):
    model = kinds.build().double()
    monitor = deepinv.DriftMonitor.load(recorded, model, preprocessing=kinds.FED)
    own = deepinv.DriftMonitor(model, [normalised(pictures(60, 0))], window=4)
    close(*(each.update(normalised(IMAGES))[0][1:3] for each in (monitor, own)))
    with pytest.raises(ValueError, match=r"std was \[0.25.*, and is now 1"):
        deepinv.DriftMonitor.load(recorded, model, preprocessing={"std": 1})


@pytest.mark.parametrize("key", ["task.reference", "statistics.targets"])
def test_other_preprocessing_is_refused_unless_asked_for(key, recorded, refused, tmp_path):
    job = [*JOB, f"task.data={recorded.parent}/dark", f"{key}={recorded}", "model.mean=[0.4]"]
    refused(rf"{key}: .*mean was \[0.5.*is now \[0.4.* statistics.any_model", *job)
    train(tmp_path / "run", *job, "statistics.any_model=true")


def test_a_synthesis_checks_the_preprocessing_too(recorded, refused):
    job = ["task=invert", *MODEL, f"statistics.targets={recorded}", "model.channel_order=bgr"]
    refused("channel_order was rgb, and is now bgr", *job)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task.data=SHARDS/part-{2..4}.tar", "task.data: .*part-4.tar matches no shard"),
        ("task.data=SHARDS task.reference=SHARDS", "task.reference: .*and no shards"),
        ("task.data=SHARDS task.reference=SHARDS/a.safetensors", "task.reference: cannot read"),
        ("task.data=SHARDS task.exit_on_drift=true", "needs a task.reference"),
        ("task.follow=true", "needs the folder to follow as task.data"),
        ("task.data=SHARDS/new task.follow=true", "needs a folder for image files"),
        ("task.data=SHARDS task.follow=true task.by_class=true", "cannot go with task.follow"),
    ],
)
def test_refusals(words, message, shards, refused):
    refused(message, *JOB, *words.replace("SHARDS", str(shards)).split())
