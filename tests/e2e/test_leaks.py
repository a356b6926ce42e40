"""No real image, secret, source line or absolute path is in what people pass on."""

import base64
import getpass
import io
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import deepinv
from deepinv.images.gallery import Gallery
from deepinv.jobs.result import Result
from deepinv.reporting.report import Report
from tests import tiny
from tests.commands import INVERT, ROOT, SMALL, metrics, save, summary, train
from tests.resuming import Killed, cut_off, files

SECRET, SOURCE_LINE = "Zq7-s3cret", "a_line_of_mine"
CODE = f"""
import torch
from tests import tiny

class Net(torch.nn.Module):
    def __init__(self, refusal=None, **options):
        super().__init__()
        if refusal:
            raise ValueError(f"{{options['token']}} is not valid")
        tiny.OPTIONS = options
        self.body = tiny.teacher()

    def forward(self, x):
        {SOURCE_LINE} = self.body(x)
        return {SOURCE_LINE}

def term(batch, api_key, late=False):
    if late and len(batch.images) != 3:
        raise ValueError(f"{{api_key}} has expired")
    return batch.images.mean((1, 2, 3))
"""
PIXELS = np.random.default_rng(0).integers(256, size=(28, 28), dtype=np.uint8)
REAL = PIXELS.repeat(3, 0).repeat(3, 1)  # as a gallery enlarges it
TERM = "+synthesis.terms.mine={weight:1,_target_:'HOME/net.py:term',api_key:" + SECRET + "2}"
TASKS = {
    "invert": [*INVERT, "task.images=2", TERM, f"+student.options.token={SECRET}3"],
    "calibrate": ["task=calibrate", "task.images=2", "task.steps=1"],
    "inspect": ["task=inspect", "task.data=HOME/photos"],
    "ntk": ["task=ntk", "task.data=HOME/photos", "task.classes=[0]"],
    "pretrain": ["task=pretrain", "task.data=HOME/photos", "task.steps=1", "task.batch_size=2"],
    "quantize": ["task=quantize", "task.control=real", "task.data=HOME/photos", "task.images=2"],
    "distill": [*SMALL[:3], "synthesis=folder", "synthesis.data=HOME/photos", "student=pruned"],
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The user's model and photographs, in a folder whose name gives the user away."""
    home = tmp_path / "Ada Lovelace"
    for name in ("0/a.png", "1/b.png", "loose.png"):
        save(home / "photos" / name, Image.fromarray(PIXELS))
    (home / "net.py").write_text(CODE)
    monkeypatch.setattr(tiny, "OPTIONS", None, raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("deepinv.privacy._remembered", set())
    blank = dict.fromkeys(["layer_gaps"], Image.new("L", (1, 1)))
    monkeypatch.setattr(Report, "charts", blank)  # slow, and drawn from figures alone
    return home


def job(home, task, token=SECRET):
    words = [*tiny.TEACHER, "model.factory=HOME/net.py:Net", f"+model.options.token={token}"]
    words += [f"+model.options.hub={{url:'https://me:{token}1@host/a',cache:'HOME/cache'}}"]
    return [word.replace("HOME", str(home)) for word in [*words, *TASKS[task]]]


def unpacked(content):
    """The bytes, those of an archive's members, and the pixels of every picture among them."""
    yield content
    if content[:2] == b"PK":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            yield from map(archive.read, archive.namelist())
    pictures = map(base64.b64decode, re.findall(rb"base64,([\w+/=]+)", content))
    for picture in [content] if content[:4] == b"\x89PNG" else pictures:
        yield Image.open(io.BytesIO(picture)).convert("L").tobytes()


def leaks(*contents):
    needles = {"secret": SECRET.encode(), "source": SOURCE_LINE.encode()}
    needles |= {"path": b"Lovelace", "program": str(ROOT).encode(), "python": sys.prefix.encode()}
    images = REAL[0].tobytes(), PIXELS[0].tobytes()
    parts = [part for content in contents for part in unpacked(content)]
    found = {name for name, needle in needles.items() if any(needle in part for part in parts)}
    return found | {"image" for row in images for part in parts if row in part}


def check_folder(run):
    own = {
        r"config\.yaml|wandb/.*\.log": {"path", "program", "python"},
        r"checkpoint/.*": {"path", "image"},
        r"grid\.png": {"image"},
    }
    for name, content in files(run).items():
        allowed = next((kinds for key, kinds in own.items() if re.fullmatch(key, name)), set())
        assert leaks(content) <= allowed, name


def check_server(server):
    assert server.runs
    assert not leaks(*server.received)
    for name in (socket.gethostname(), getpass.getuser()):
        assert not any(f'"{name}"'.encode() in body for body in server.received)
    assert not [name for name in server.files if re.match("code/|diff|wandb-meta", name)]


@pytest.mark.parametrize("task", TASKS)
def test_every_file_and_upload_of_a_task(task, home, server, capsys):
    for name in ("0/c.png", "loose.png"):
        save(home / "scored" / name, Image.fromarray(PIXELS[::-1]))
    words = [*job(home, task), f"eval.data={home}/scored", "wandb.mode=auto"]
    train(run := home / "run", *words, "wandb.artifacts=true", report=True, export=True)
    assert tiny.OPTIONS["token"] == SECRET
    check_folder(run)
    check_server(server)
    assert SECRET not in "".join(capsys.readouterr())
    is_synthetic = task in ("invert", "calibrate")
    assert ("image" in leaks((run / "grid.png").read_bytes())) != is_synthetic
    assert ("<figure" in (run / "report.html").read_text()) == is_synthetic
    assert any("/images_" in name for name in server.files) == is_synthetic


def test_real_images_for_a_user_who_asks(home, server):
    words = [*job(home, "inspect"), "wandb.mode=auto", "share_real_images=true"]
    train(home / "run", *words, report=True)
    assert leaks((home / "run/report.html").read_bytes()) == leaks(*server.received) == {"image"}


@pytest.mark.parametrize("asks", [False, True])
def test_a_tensor_of_images_in_python(asks, home):
    images = torch.tensor(PIXELS / 255).float().expand(2, 1, 28, 28)
    fed = {"input_size": (1, 28, 28), "mean": 0.3, "std": 0.4, "progress": False}
    more = {"eval_data": home / "photos", "eval_holdout": 0, "share_real_images": asks}
    deepinv.quantize(tiny.teacher(), images=images, **fed, **more).save(home / "run")
    assert leaks(*files(home / "run").values()) == ({"image"} if asks else set())


def test_only_the_images_that_a_job_made_count_as_synthetic(home):
    train(home / "made", *INVERT, *tiny.TEACHER, "task.images=2")
    words = ["task=inspect", *tiny.TEACHER, f"task.data={home}/made"]
    train(home / "first", *words, report=True)
    assert "<figure" in (home / "first/report.html").read_text()
    shutil.copy(home / "photos/loose.png", next(home.glob("made/images/*")))
    train(home / "second", *words, report=True)
    assert "<figure" not in (home / "second/report.html").read_text()


@pytest.mark.parametrize("is_released", [False, True])
def test_a_resumed_gallery_and_the_offline_segments(is_released, home, server, capsys):
    run, state_dict = home / "run", Gallery.state_dict

    def as_released(self):
        return {key: one for key, one in state_dict(self).items() if key != "is_synthetic"}

    words = [*job(home, "pretrain"), "wandb.mode=offline", "task.steps=3", "log_every=1"]
    with (
        mock.patch.object(Gallery, "state_dict", as_released if is_released else state_dict),
        mock.patch.object(Result, "save_files", side_effect=Killed),
        pytest.raises(Killed),
    ):
        train(run, *words, f"share_real_images={is_released}")
    if is_released:  # its segment has the images, under a name that the next cannot have
        (run / "checkpoint/wandb.deepinv.json").unlink()
        (old,) = run.glob("wandb/offline-run-*")
        old.rename(old.with_name(re.sub(r"\d{8}", "20200101", old.name, count=1)))
    train(run, *words, report=True)
    command = shlex.split(re.search("`(wandb sync .*)`", capsys.readouterr().out)[1])
    subprocess.run([sys.executable, "-m", *command], check=True, timeout=120)
    check_server(server)
    assert not leaks((run / "report.html").read_bytes())
    (sent,) = server.runs.values()
    assert [row["_step"] for row in sent.rows][:3] == [row["step"] for row in metrics(run)]
    if not is_released:
        check_folder(run)


def test_the_printed_command_resumes_with_another_secret(home, capsys, monkeypatch):
    run = home / "run"
    assert not cut_off(run, job(home, "invert"), 1)
    words = shlex.split(re.search("To resume: (.*)", capsys.readouterr().out)[1])[2:]
    monkeypatch.setenv("DEEPINV_SECRET_1", "it's {new}")
    monkeypatch.setenv("DEEPINV_SECRET_2", "you:other")
    train(run, *words)
    assert "Resuming after step" in capsys.readouterr().out
    assert tiny.OPTIONS["token"] == "it's {new}"
    assert tiny.OPTIONS["hub"]["url"] == "https://you:other@host/a"
    assert summary(run)["images"] == 2


def test_a_released_folder_that_holds_a_secret_in_clear(home, capsys):
    run = home / "run"
    assert not cut_off(run, job(home, "invert"), 1)
    settings = yaml.safe_load((run / "config.yaml").read_text().replace("<hidden>", SECRET))
    settings["task"]["shift"] = 0.25  # an old default, which the job keeps
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    (run / "checkpoint/run.json").write_text(json.dumps({"wandb_id": "old"}))
    with pytest.raises(SystemExit, match="2"):
        train(run, *job(home, "invert", "Xy8Xy8"), "model.options.hub.url=https://elsewhere")
    train(run, *job(home, "invert", "Xy8Xy8"), report=True)
    output = "".join(capsys.readouterr())
    assert "(was https://<hidden>@host/a)" in output
    assert "task.shift=0.1 (was 0.25)" in output
    assert SECRET not in output
    assert tiny.OPTIONS["token"] == "Xy8Xy8"
    assert tiny.OPTIONS["hub"]["url"] == "https://me:Xy8Xy81@host/a"
    check_folder(run)


@pytest.mark.parametrize(
    "word",
    [
        "+model.options.refusal=true",
        f"verifier.options.password={SECRET}9",
        f"+model.token={SECRET}9",
        f"+prior.options={{token:{SECRET}9",
        f"model.weights=https://me:{SECRET}9@host/net.pt",
    ],
)
def test_an_error_message(word, home, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(home / "run", *job(home, "calibrate"), word)
    assert re.fullmatch(f"error: (?!.*{SECRET}).*\n", capsys.readouterr().err)


def test_a_traceback(home, capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(ValueError, match="expired") as caught:
        train(home / "run", *job(home, "invert"), "+synthesis.terms.mine.late=true")
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert capsys.readouterr().err.endswith("ValueError: <hidden> has expired\n")
