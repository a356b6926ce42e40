"""Outside kernels, in NumPy and in compiled C, against the same functions in PyTorch."""

import ctypes
import pickle
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import deepinv
from tests import reference
from tests.networks import Net
from tests.reference import close, gradients, network, randn, trained


def square_forward(x):
    return torch.tensor(x.numpy() ** 2)


def square_backward(grad, x):
    return (torch.tensor(2 * x.numpy() * grad.numpy()),)


SQUARES = {
    "looped": deepinv.opaque(square_forward, square_backward),
    "batched": deepinv.opaque(square_forward, square_backward, batched_backward=True),
    "with a rule": deepinv.opaque(
        square_forward, square_backward, lambda tangents, x: square_backward(*tangents, x)[0]
    ),
}
squares = pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)

TRANSFORMS = {
    "vmap": lambda f, x: vmap(f, 1, 1)(torch.stack((x, 2 * x), 1)),
    "jacrev": lambda f, x: jacrev(f)(x),
    "chunked jacrev": lambda f, x: jacrev(f, chunk_size=2)(x),
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "jvp": lambda f, x: jvp(f, (x,), (x.cos(),)),
    "deepinv.jvp": lambda f, x: deepinv.jvp(f, x, x.cos()),
    "vmap of jacrev": lambda f, x: vmap(jacrev(f))(torch.stack((x, 2 * x, -x))),
    "vmap of jacfwd": lambda f, x: vmap(jacfwd(f))(torch.stack((x, 2 * x, -x))),
    "jacrev of vmap": lambda f, x: jacrev(vmap(f))(torch.stack((x, 2 * x))),
    "jacfwd of vmap": lambda f, x: jacfwd(vmap(f))(torch.stack((x, 2 * x))),
    "autograd": lambda f, x: torch.autograd.functional.jacobian(f, x),
    "double backward": lambda f, x: torch.autograd.functional.jvp(f, x, x.cos()),
    "jacobian": lambda f, x: deepinv.jacobian(f, x),
}
transforms = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def compiled_distance(path):
    library = ctypes.CDLL(str(path))

    def call(name, *arguments):
        kinds = {int: ctypes.c_int64, float: ctypes.c_double}
        pointer = lambda x: ctypes.c_void_p(x.data_ptr())  # noqa: E731
        getattr(library, name)(*(kinds.get(type(x), pointer)(x) for x in arguments))

    def forward(points, triangles, scale):
        results = points.new_empty(len(points)), torch.empty(len(points), dtype=torch.int64)
        call("forward", len(points), len(triangles), scale, points, triangles, *results)
        return results

    def backward(grad, points, triangles, scale, indices):
        results = torch.zeros_like(points), torch.zeros_like(triangles)
        call("backward", len(points), scale, grad, points, triangles, indices, *results)
        return *results, None

    return deepinv.opaque(forward, backward, residuals=True)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("there is no C compiler")
    path, source = (
        tmp_path_factory.mktemp("c") / "triangles.so",
        Path(__file__).parent / "triangles.c",
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", path, source, "-lm"], check=True)
    return path


def plain_distance(points, triangles, scale):
    """To the plane where the foot is inside the triangle, and otherwise to its nearest edge."""
    edges, gaps = triangles.roll(-1, 1) - triangles, points[:, None, None] - triangles
    along = ((gaps * edges).sum(-1) / edges.square().sum(-1)).clamp(0, 1)
    to_edge = (gaps - along[..., None] * edges).norm(dim=-1).amin(-1)
    normals = nn.functional.normalize(torch.linalg.cross(edges[:, 0], edges[:, 1]), dim=-1)
    inward = torch.linalg.cross(normals[:, None].expand_as(edges), edges)
    inside = ((gaps * inward).sum(-1) > 0).all(-1)
    return scale * torch.where(inside, (gaps[:, :, 0] * normals).sum(-1).abs(), to_edge).amin(1)


POINTS, TRIANGLES = randn(7, 3), 2 * randn(4, 3, 3, seed=1)


@squares
def test_squaring_three_numbers(square):
    x = torch.tensor([1.0, 2.0, 3.0])
    assert torch.equal(jacrev(square)(x), torch.diag(2 * x))


@squares
@transforms
def test_numpy_under_every_transform(square, transform):
    x = randn(3, 2)
    close(transform(lambda z: square(z.T).T.sin(), x), transform(lambda z: (z**2).sin(), x))


@transforms
def test_c_under_every_transform(library, transform):
    ours, theirs = (
        transform(partial(distance, triangles=TRIANGLES, scale=0.5), POINTS)
        for distance in (
            lambda x, triangles, scale: compiled_distance(library)(x, triangles, scale),
            plain_distance,
        )
    )
    close(ours, theirs)


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_the_distances_jacobian_is_block_sparse(library, jacobian):
    found = jacobian(compiled_distance(library), (0, 1))(POINTS, TRIANGLES, 0.5)
    close(found, jacrev(plain_distance, (0, 1))(POINTS, TRIANGLES, 0.5))
    assert torch.equal(found[0].any(2), torch.eye(7, dtype=torch.bool))
    assert (found[1].flatten(2).any(2).sum(1) == 1).all()
    assert len(found[1].unique(dim=0)) == 7


def check_kernel(library):
    def model(distance):
        run = lambda m, x: m.b(distance(m.a(x), m.mesh, 0.5)[:, None]).tanh()  # noqa: E731
        mesh = nn.Parameter(TRIANGLES.clone())
        return trained(Net(run, a=nn.Linear(3, 3), mesh=mesh, b=nn.Linear(1, 4)))

    ours, theirs = model(compiled_distance(library)), model(plain_distance)
    expected, vector = reference.ntk(theirs, POINTS), randn(7, 4)
    close(deepinv.ntk(ours, POINTS), expected)
    product = deepinv.ntk_vector_product(ours, POINTS, vector)
    close(product, torch.einsum("nmab,mb->na", expected, vector))
    close(deepinv.jacobian(ours, POINTS), reference.jacobian(theirs, POINTS))


def test_inside_a_tangent_kernel(ranks, library):
    check_kernel(library)
    ranks.run(check_kernel, library)


@squares
def test_inside_a_penalty(square):
    def model(function):
        run = lambda m, x: m.b(m.a(function(x)).tanh())  # noqa: E731
        return trained(Net(run, a=nn.Linear(3, 3), b=nn.Linear(3, 2)))

    ours, theirs, tangent = model(square), model(torch.square), randn(7, 3, seed=2)
    found = deepinv.jvp_penalty(ours, POINTS, tangent=tangent)
    expected = reference.penalty(theirs, POINTS, tangent)
    close(found, expected)
    close(gradients(found, ours.parameters()), gradients(expected, theirs.parameters()))


@squares
def test_inside_a_synthesis_loss(square):
    def images(function):
        model = nn.Sequential(Net(lambda _, x: function(x)), network()).eval()
        options = {"input_size": (2, 6, 6), "mean": [0.5] * 2, "std": [0.3] * 2, "steps": 4}
        return deepinv.invert(model, 3, precision="fp64", **options)[0]

    close(images(square), images(torch.square))


def _backward_twice(f, x):
    (first,) = torch.autograd.grad(f(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad((first + x).sum(), x)


@squares
@pytest.mark.parametrize(
    "second",
    [
        lambda f, x: hessian(f)(x),
        lambda f, x: jacrev(jacrev(f))(x),
        lambda f, x: jacrev(jacfwd(f))(x),
        lambda f, x: jacfwd(jacfwd(f))(x),
        lambda f, x: jvp(grad(f), (x,), (x,)),
        _backward_twice,
    ],
)
def test_a_second_derivative_is_an_error(square, second):
    with pytest.raises(RuntimeError, match="no second derivative"):
        second(lambda x: square(x).sum(), randn(3))


def test_a_batched_backward_runs_once():
    shapes = []

    def backward(grad, x):
        shapes.append(grad.shape)
        return square_backward(grad, x)

    jacrev(deepinv.opaque(square_forward, backward, batched_backward=True))(randn(5))
    assert shapes == [(5, 5)]


def test_integer_inputs_and_pickling():
    def backward(grad, x, indices):
        return torch.zeros_like(x).index_add(0, indices, grad), None

    take, indices = deepinv.opaque(lambda x, i: x[i], backward), torch.tensor([[2, 0], [1, 1]])
    for jacobian in (jacrev, jacfwd):
        close(vmap(jacobian(take), (None, 0))(randn(3), indices), torch.eye(3)[indices])
    close(pickle.loads(pickle.dumps(SQUARES["looped"]))(POINTS), POINTS**2)


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: x.numpy(), square_backward, "must be a tensor, not ndarray"),
        (lambda x: (x, x), square_backward, "residuals=True"),
        (square_forward, lambda grad, x: (grad, x), "for 1 input"),
        (square_forward, lambda grad, x: (grad[:1],), r"input 0 has shape \(1,\)"),
    ],
)
def test_a_kernel_that_answers_wrongly(forward, backward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jacrev(deepinv.opaque(forward, backward))(randn(3))


def test_a_numpy_residual_in_a_buffer_that_the_kernel_reuses():
    buffer = torch.zeros(3).numpy()

    def forward(x):
        buffer[:] = 2 * x.numpy()
        return x * x, buffer

    square = deepinv.opaque(forward, lambda g, x, slope: g * torch.tensor(slope), residuals=True)
    x = torch.arange(6.0).view(2, 3)
    close(grad(lambda x: vmap(square)(x).sum())(x), 2 * x)


def test_a_kernel_that_gives_indices_under_a_jvp():
    order, x = deepinv.opaque(torch.argsort, lambda g, x: (None,)), randn(5)
    close(jvp(lambda x: x[order(x)], (x,), (x.cos(),))[1], x.cos()[x.argsort()])


def test_the_older_vmap_is_refused():
    with pytest.raises(RuntimeError, match="cannot take vectorize=True"):
        torch.autograd.functional.jacobian(SQUARES["looped"], randn(3), vectorize=True)
