"""What a long fit needs: checkpoints, progress, bounded memory, and work linear in depth."""

from collections import Counter
from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch

from deepinv.compression.quantization import calibration, graph, layer_fit, planning, probe
from deepinv.compression.quantization.calibration import ActivationCache
from deepinv.compression.quantization.effort import EFFORTS
from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.errors import memory_hint
from deepinv.execution.progress import Silent
from deepinv.runs.checkpoint_files import CheckpointFiles, decode, encode
from tests.compression.quantization import graphs
from tests.compression.quantization.graphs import GRAPHS, build, far_from_zero, fit, fitted


class Killed(BaseException):
    pass


class Interrupter(Silent):
    """Saves at each safe point after the search, and kills the fit after ``saves`` of them."""

    def __init__(self, folder, saves=None):
        self.files, self.saves, self.totals = CheckpointFiles(folder), saves, {}

    def track(self, name, part):
        self.name, self.part = name, part
        saved = decode(*self.files.read() or ("{}", {}), self.files.read_block)
        if name in saved:
            part.load_state_dict(saved[name])

    def iterate(self, label, items):
        yield from items
        if items:
            self.totals[label] = len(items)

    def counts(self, **_):
        return self.part["plan"] is not None

    def safe_point(self, **options):
        if self.saves is not None and self.counts(**options):
            self.files.write(*encode({self.name: self.part.state_dict()}))
            self.saves -= 1
            if not self.saves:
                raise Killed


@pytest.mark.parametrize(("name", "bits"), [("residual", 4), ("mobile", 8), ("awkward", 8)])
def test_a_killed_fit_goes_on_at_its_layer_and_writes_the_same_file(name, bits, tmp_path):
    whole = fitted(name, bits)
    for saves in (1, 2, 1):  # after the plan, two layers, and one more
        with pytest.raises(Killed):
            fit(GRAPHS[name](), bits, progress=Interrupter(tmp_path, saves))
    assert fit(GRAPHS[name](), bits, progress=(last := Interrupter(tmp_path))) == whole
    left = len(whole.layer_bits) - 3
    assert last.totals == {"passing finished layers": 3, "fitting layers": left}


@pytest.mark.parametrize("forced", [False, True])
def test_a_search_that_is_killed_again_and_again_repeats_no_pass(tmp_path, monkeypatch, forced):
    passes, observe, measure = [], planning.observe, planning.DamageMeter.__call__
    monkeypatch.setattr(planning, "observe", lambda *a: passes.append("ranges") or observe(*a))
    monkeypatch.setattr(
        planning.DamageMeter, "__call__", lambda *a: passes.append(1) or measure(*a)
    )
    whole, expected = fit(far_from_zero()), list(passes)
    assert whole.float_tensors and len(expected) > 8
    passes.clear()

    def counts(self, force=False, **_):
        return self.part["plan"] is None and (force or not forced)

    monkeypatch.setattr(Interrupter, "counts", counts)
    result, starts = None, 0
    while result is None:
        starts += 1
        with suppress(Killed):
            result = fit(far_from_zero(), progress=Interrupter(tmp_path, 1))
    assert (result, passes) == (whole, expected)
    assert starts == (2 + (len(expected) - 1) // 8 if forced else len(expected) + 1)


def test_a_fit_has_the_name_under_which_released_versions_saved_it(tmp_path):
    fit(GRAPHS["mobile"](), progress=(progress := Interrupter(tmp_path)))
    assert progress.name == "quantizer-own-114c1697"


def test_the_state_of_version_0_3_is_taken_up(tmp_path):
    with suppress(Killed):
        fit(GRAPHS["mobile"](), progress=(first := Interrupter(tmp_path, 3)))
    plan = {key: first.part["plan"][key] for key in ("stream_factors", "grids", "in_float")}
    layers = [{key: one[key] for key in ("matrix", "grid")} for one in first.part["layers"]]
    first.files.write(*encode({first.name: {"plan": plan, "layers": layers}}))
    assert fit(GRAPHS["mobile"](), progress=(last := Interrupter(tmp_path))) == fitted("mobile")
    assert last.totals == {"passing finished layers": 2, "fitting layers": 6}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", GRAPHS)
def test_layers_are_solved_on_the_gpu(name, monkeypatch):
    model, alone, devices = GRAPHS[name](), fitted(name), set()
    solve = layer_fit.round_weights
    monkeypatch.setattr(
        layer_fit, "round_weights", lambda *a: devices.add(a[1].device) or solve(*a)
    )
    result = fit(model, device="cuda:0")
    assert devices == {torch.device("cuda:0")}
    assert graphs.error(result.file, model) < 1.5 * graphs.error(alone.file, model)


def test_the_fit_of_another_graph_is_not_taken_up(tmp_path):
    with suppress(Killed):
        fit(GRAPHS["mobile"](), progress=Interrupter(tmp_path, 3))
    assert fit(GRAPHS["residual"](), progress=(last := Interrupter(tmp_path))) == fitted("residual")
    assert last.totals["fitting layers"] == 5
    assert last.totals["measuring ranges"] == 16


def chain(depth):
    body = " ".join(f"t{i + 1} = Conv(t{i}, w{i})" for i in range(depth)).replace("(t0", "(x")
    turns = {f"w{i}": np.linalg.qr(graphs.weights(f"{i}", 3, 3))[0] for i in range(depth)}
    return build(
        f"{body} y = Flatten(t{depth})", **{k: v[..., None, None] for k, v in turns.items()}
    )


def test_no_layer_runs_more_often_in_a_deeper_graph(monkeypatch):
    runs, open_session = Counter(), probe.open_session

    def counted(file, **options):
        session, nodes = open_session(file, **options), onnx.load_from_string(file).graph.node
        names, run = [node.name for node in nodes if node.op_type == "Conv"], session.run
        session.run = lambda *arguments: runs.update(names) or run(*arguments)
        return session

    monkeypatch.setattr(probe, "open_session", counted)
    # The search has a test of its own.
    monkeypatch.setitem(EFFORTS, "full", EFFORTS["full"]._replace(slight_error=1))
    most = []
    for depth in (3, 12):
        runs.clear()
        fit(chain(depth))
        most.append(max(runs.values()))
    assert most[0] == most[1]


@pytest.mark.parametrize(
    ("width", "is_costly", "views"),
    [(16, False, 40), (72, False, 72), (900, False, 96), (900, True, 24)],
)
def test_a_cheap_graph_gets_a_view_for_each_weight_of_a_layer(width, is_costly, views, monkeypatch):
    if is_costly:
        monkeypatch.setattr(calibration, "_COSTLY_VIEW", 1)
        monkeypatch.setattr(calibration, "_PASS_BUDGET", 1)
    body = "a = Conv(x, w)  m = GlobalAveragePool(a)  f = Flatten(m)  y = Gemm<transB=1>(f, v)"
    model = graph.Graph.of(build(body, w=(width, 3, 1, 1), v=(5, width)))
    world = World(Group(), torch.device("cpu"))
    effort = EFFORTS["full"]._replace(min_views=24, max_views=40, max_views_if_wide=96)
    assert calibration.Calibration(model, graphs.sample, world, effort).views_for("y") == views


def test_the_kept_activations_stay_within_their_budget(monkeypatch):
    held, advance = {}, ActivationCache.advance
    totals = []

    def watched(self, *arguments):
        for x in advance(self, *arguments):
            held[self] = sum(one.nbytes for kept in self._kept.values() for one in kept.values())
            totals.append(max(held.values()))
            yield x

    monkeypatch.setattr(ActivationCache, "advance", watched)
    monkeypatch.setattr(calibration, "_CACHE_BYTES", 2**17)
    result = fit(GRAPHS["residual"]())
    assert 2**15 < max(totals) <= 2**17
    assert graphs.error(result.file, GRAPHS["residual"]()) < 0.07


def test_a_gram_matrix_that_does_not_fit_is_named(monkeypatch):
    monkeypatch.setattr(
        layer_fit, "round_weights", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(RuntimeError) as caught:
        fit(chain(1))
    assert memory_hint(caught.value) == (None, "the Gram matrix of t1 (3 x 3)")
