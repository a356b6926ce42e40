"""``report.html``, as a browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.commands import INVERT, SMALL, summary, train

NAMES = ["<script>document.title='run'</script>", '"><img src=x>', "Crème & $x^$", "../up"]
NAMES += list("efghij")

# The report forbids scripts, so a page around it looks inside.
PROBE = """<iframe src="report.html" width="1200" height="900" onload="
const page = this.contentDocument;
document.body.textContent = JSON.stringify({
  title: page.title,
  scripts: page.scripts.length,
  captions: [...page.querySelectorAll('figcaption')].map(one => one.textContent),
  images: [...page.images].map(one => [one.src.slice(0, 5), one.naturalWidth > 0]),
  charts: page.querySelectorAll('.chart').length,
  layers: [...page.querySelectorAll('#gaps td:first-child')].map(one => one.textContent),
  results: page.querySelector('#results').innerText,
  order: [...page.querySelectorAll('h1, #verdict strong, #comparison th[scope=col], h2')]
    .map(one => one.textContent),
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
})"></iframe>"""


def shown(report, folder):
    """What Chromium finds in ``report``, once it is alone in another folder."""
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if browser is None:
        pytest.skip("Chromium is not installed")
    shutil.copy(report, folder)
    (folder / "probe.html").write_text(PROBE)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update", "dump-dom"]
    flags += ["allow-file-access-from-files", f"user-data-dir={folder / 'profile'}"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags), (folder / "probe.html").as_uri()]
    page = subprocess.run(command, capture_output=True, timeout=300, check=True, encoding="utf-8")
    return json.loads(html.unescape(re.search("<body>(.*)</body>", page.stdout, re.DOTALL)[1]))


@pytest.mark.parametrize("task", ["invert", "distill", "inspect", "pretrain", "quantize", "ntk"])
def test_the_report_of_each_task(tmp_path, idx_folder, task):
    overrides = {
        "invert": [*INVERT, "task.classes=[0,1,2,3]"],
        "distill": [*SMALL, "synthesis.batch_size=10"],
        "inspect": ["task=inspect"],
        "ntk": ["task=ntk", "task.classes=[0]"],
        "quantize": [*INVERT[1:], "task=quantize", "task.classes=[0,1,2,3]"],
        "pretrain": ["task=pretrain", "task.steps=2", f"task.data={idx_folder}"],
    }[task]
    names = ",".join("'" + name.replace("'", "\\'") + "'" for name in NAMES)
    run = tmp_path / "run"
    overrides = [*overrides, "share_real_images=true"]
    train(run, *overrides, f"model.classes=[{names}]", f"eval.data={idx_folder}", report=True)
    page = shown(run / "report.html", tmp_path)
    assert (page["title"], page["scripts"], page["overflows"]) == (f"deepinv: {task}", 0, False)
    assert all(image == ["data:", True] for image in page["images"])
    assert all(any(name in caption for caption in page["captions"]) for name in NAMES[1:3])
    expected = {"pretrain": (1, 0), "ntk": (3, 0), "quantize": (3, 5)}.get(task, (2, 5))
    assert (page["charts"], len(page["layers"])) == expected
    if task == "quantize":
        opening = ["teacher", f"Verdict: {summary(run)['verdict']}", "Results", "before", "after"]
        assert page["order"][:8] == [
            *opening,
            "What changed",
            "Error per layer",
            "What stayed in float",
        ]
        assert page["order"][-2:] == ["Curves", "Settings"]
    forms = {"gap": "{:.3f}", "accuracy": "{:.2f}%", "effective_rank": "rank {:.1f}"}
    key = next(key for key in forms if key in summary(run))
    assert forms[key].format(summary(run)[key]) in page["results"]
