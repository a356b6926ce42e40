"""Each private PyTorch interface still does what deepinv uses it for."""

import ast
import contextvars
import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import BaseTorchFunctionMode

from deepinv import torch_internals as private
from tests.commands import ROOT
from tests.reference import close
from tests.threads import replicate


def test_the_base_classes():
    assert isinstance(nn.SyncBatchNorm(1), private.BatchNormBase)
    assert isinstance(nn.ConvTranspose1d(1, 1, 1), private.ConvBase)
    assert isinstance(nn.InstanceNorm2d(1), private.InstanceNormBase)


def test_trees():
    tree = {"a": [1, (2.0,)]}
    leaves, shape = private.pytree.tree_flatten(tree)
    assert leaves == private.pytree.tree_leaves(tree) == [1, 2.0]
    assert private.pytree.tree_unflatten(leaves, shape) == tree
    assert private.pytree.tree_map_only(int, str, tree) == {"a": ["1", (2.0,)]}
    assert private.pytree.tree_flatten_with_path(tree)[0][0][0][0].key == "a"


@pytest.mark.slow
def test_the_wrappers_and_the_compiler():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer, traced = nn.ReLU(), []
    assert torch.compile(layer, backend="eager").get_submodule(private.COMPILED_CHILD) is layer
    assert checkpoint_wrapper(layer).get_submodule(private.CHECKPOINTED_CHILD) is layer
    assert private.is_compiler_loaded()
    layer = nn.Sequential(layer)
    layer.compile(backend=lambda graph, _: traced.append(graph) or graph)
    private.forget_compilation(layer)
    layer(torch.ones(1))
    assert not traced
    plain = private.never_compiled(lambda x: x + torch.compiler.is_compiling())
    with private.recompile_limit(3):
        assert torch.compile(lambda x: plain(x), backend="eager")(torch.zeros(())) == 0


def test_the_tables_of_a_module():
    model = nn.Sequential(layer := nn.BatchNorm1d(2))
    assert private.child_table(model) == {"0": layer}
    assert private.parameter_table(layer)["weight"] is layer.weight
    assert private.buffer_table(layer)["running_var"] is layer.running_var
    assert vars(layer)[private.BUFFER_TABLE] is private.buffer_table(layer)
    private.replace_tables(layer, parameters={"weight": 1}, buffers={"running_var": 2})
    private.replace_tables(model, modules={})
    assert (layer.weight, layer.running_var, len(model)) == (1, 2, 0)


def test_the_tensors_that_a_module_saves():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("scratch", torch.ones(1), persistent=False)
    assert private.saved_tensors(layer).keys() == layer.state_dict().keys()


def test_the_hooks_of_a_module():
    layer = nn.ReLU()
    handle = layer.register_forward_pre_hook(print, with_kwargs=True)
    assert private.pre_hook_table(layer) == {handle.id: print}
    assert private.has_hooks(layer) and not private.has_hooks(layer, before=False)
    private.remove_pre_hook(layer, handle.id)
    handle = layer.register_forward_hook(print, always_call=True)
    assert private.post_hook_table(layer) == {handle.id: print}
    private.remove_post_hook(layer, handle.id)
    assert not private.has_hooks(layer)
    with nn.modules.module.register_module_forward_hook(print):
        assert private.has_hooks(layer)


def test_replicas():
    replica = replicate(layer := nn.Linear(1, 1))
    assert private.is_replica(replica) and not private.is_replica(layer)
    assert private.replica_parameters(replica).keys() == {"weight", "bias"}


def test_convolutions():
    layer, x = nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode="reflect"), torch.rand(1, 1, 4, 4)
    padded = F.pad(x, private.conv_padding(layer), "reflect")
    close(
        private.conv_forward(layer, x, -layer.weight), F.conv2d(padded, -layer.weight, layer.bias)
    )


def test_the_state_of_a_tensor():
    x = torch.ones(2)
    assert (private.tensor_version(x), private.tensor_version(x.mul_(2))) == (0, 1)
    assert private.is_view(x[:1]) and not private.is_view(x)
    assert private.is_zero_tensor(torch._efficientzerotensor(1)) and not private.is_zero_tensor(x)
    assert not private.has_gradient_hooks(x.requires_grad_())
    x.register_hook(print)
    assert private.has_gradient_hooks(x)


def test_the_state_of_autograd():
    x, seen, first = torch.ones(1, requires_grad=True), [], private.sequence_number()
    y = x.sin()
    assert private.sequence_number(y.grad_fn) == first
    y.register_hook(lambda g: seen.append((private.graph_task_id() >= 0, private.is_batched(g))))
    torch.autograd.grad(y, x, torch.ones(2, 1), is_grads_batched=True)
    assert (seen, private.graph_task_id(), private.is_batched(x)) == ([(True, True)], -1, False)


@pytest.mark.parametrize(
    ("holds", "block"),
    [
        (private.has_saved_tensor_hooks, lambda: torch.autograd.graph.saved_tensors_hooks(id, id)),
        (private.in_function_mode, BaseTorchFunctionMode),
        (private.in_dual_level, forward_ad.dual_level),
        (lambda: not private.is_forward_grad_enabled(), lambda: private.forward_grad_mode(False)),
    ],
)
def test_the_modes(holds, block):
    private.load_forward_rules()
    with block():
        assert holds()
    assert not holds()


def test_who_is_calling():
    class Asking(nn.Module):
        def forward(self):
            return private.is_call_with_hooks()

    class Listening(BaseTorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            callers[func] = private.is_autograd_functional_calling()
            return func(*args, **kwargs or {})

    assert Asking()() and not Asking().forward()
    callers = {}
    with Listening(), Listening():
        torch.autograd.functional.vjp(lambda x: x.sin(), torch.ones(1))
    assert callers[torch.Tensor.detach] and not callers[torch.Tensor.sin]


def test_custom_operators():
    assert private.is_custom_operator(torch.ops.quantized.add)
    assert private.is_custom_operator(torch.ops.quantized.add.default)
    assert not any(map(private.is_custom_operator, (torch.ops.aten.add.Tensor, torch.add)))


def test_a_running_transform():
    assert torch.vmap(lambda x: x + private.in_func_transform())(torch.zeros(1)) == 1
    assert not private.in_func_transform()


def test_the_kernels():
    x, weight = torch.rand(3, 4), torch.rand(5, 4)
    close(private.weight_norm_kernel(x, torch.ones(3, 1), 0), F.normalize(x), 1e-6)
    if torch.backends.mkldnn.is_available():
        close(private.onednn_linear(x, weight), x @ weight.T, 1e-5)
    before = copy.deepcopy(x)
    private.divide_all([x], 2)
    close(2 * x, before)
    assert isinstance(private.cpu_has_bf16(), bool)


def test_arithmetic_on_lists():
    x, y = torch.zeros(2), torch.full((2,), 4.0)
    private.copy_each_([x], [y])
    private.mul_each_([x], 3)
    private.add_each_([x], [y], alpha=2)
    private.lerp_each_([x], [y], 0.25)
    assert x.tolist() == [16, 16]


def check_ddp():
    layer, seen = nn.Linear(1, 1), []
    layer.register_forward_hook(lambda *_: seen.append(private.running_ddp()))
    ddp = nn.parallel.DistributedDataParallel(layer)
    private.settle_ddp_buckets(ddp)
    (x,) = private.ddp_before_forward(ddp, torch.full((1, 1), float(dist.get_rank())))
    private.ddp_after_forward(ddp, layer(x)).sum().backward()
    assert layer.weight.grad.item() == pytest.approx(1)
    with torch.no_grad():
        ddp(x)
    with private.ddp_running(ddp):
        layer(x)
    assert seen == [None, ddp, ddp]
    assert private.group_timeout(dist.group.WORLD).total_seconds() == 120


def test_ddp(ranks):
    ranks.run(check_ddp)


def test_numbered_replicas():
    layer = nn.ReLU()
    private.number_replicas(layer)
    first, second = replicate(layer), replicate(layer)
    private.stop_numbering_replicas(layer)
    assert private.context_of_replica(first) == contextvars.copy_context()
    assert private.context_of_replica(replicate(layer)) is None
    places = [private.place_in_batch(one) for one in (second, first, layer, replicate(layer))]
    assert places[1] < places[0] < places[2] < places[3]


def test_copying_many_tensors():
    tensors = [torch.ones(2), torch.ones(3).double()]
    copies = private.copy_all(tensors)
    tensors[0].zero_()
    assert [one.tolist() for one in copies] == [[1, 1], [1, 1, 1]]


def test_packing_calls_its_kernel():
    class Seeing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen = []
    with Seeing():
        nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1, 1), [2])
    assert private.pack_sequence_kernel in seen


def check_sharding_hooks():
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(nn.Linear(3, 3))
    layer.register_forward_hook(print)
    for table in (private.pre_hook_table, private.post_hook_table):
        assert len(private.sharding_hooks(table(layer))) == 1


def test_sharding_hooks(ranks):
    ranks.run(check_sharding_hooks)


def test_every_name_has_a_test_here():
    source = Path(private.__file__).read_text()
    names = re.findall(r"^(?:def )?([A-Za-z]\w+)(?:\(|(?:: .*)? = )", source, re.MULTILINE)
    assert set(names) == set(re.findall(r"private\.([A-Za-z]\w+)", Path(__file__).read_text()))


def test_no_other_module_reaches_into_pytorch():
    for path in set((ROOT / "deepinv").rglob("*.py")) - {Path(private.__file__).resolve()}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                text = ast.unparse(node)
                assert not re.match(
                    r"(from torch.*[. ]|(import )?(torch|forward_ad|nn)[\w.]*\.)_(?!_)", text
                ), path
