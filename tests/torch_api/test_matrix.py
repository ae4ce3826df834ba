"""Each kind of operator in each mode, against the same function in plain PyTorch: values, writes and gradients."""

import types

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from support import Project, compiled

MANIFEST = """\
namespace: NS
sources: [kernel.c]
ops:
  - func: cube(Tensor x) -> Tensor
    tensors: {"x, return": "float32[N]"}
    dispatch: {CPU: cube_cpu}
    backward: {x: 3 * x * x * grad}
  - func: triple_(Tensor(a!) x) -> ()
    tensors: {x: "float32[N]"}
    dispatch: {CPU: triple_cpu}
    backward: {x: 3 * grad}
  - func: times_(Tensor(a!) x, Tensor y) -> ()
    tensors: {"x, y": "float32[N]"}
    dispatch: {CPU: times_cpu}
    backward: {x: grad * y, y: grad * x}
  - func: halves(Tensor x) -> (Tensor square, Tensor negative, Tensor sign)
    tensors: {"x, square, negative": "float32[N]", sign: "int64[N]"}
    dispatch: {CPU: halves_cpu}
    backward: {x: 2 * x * grad_square - grad_negative}
  - func: total(Tensor[] parts) -> Tensor
    tensors: {"parts, return": "float32[N]"}
    require: [len(parts) > 0]
    dispatch: {CPU: total_cpu}
    backward: {parts: "torch.outer(torch.arange(1.0, 4), grad).unbind()"}
  - func: triple_each_(Tensor(a!)[] parts) -> ()
    tensors: {parts: "float32[N]"}
    dispatch: {CPU: triple_each_cpu}
    backward: {parts: "(3 * torch.stack(grad)).unbind()"}
  - func: positives(Tensor x) -> Tensor
    tensors: {x: "float32[N]", return: "float32[Kept]"}
    prepare: count
    dispatch: {CPU: positives_cpu}
    backward: {x: "torch.zeros_like(x).index_put((x > 0).nonzero(as_tuple=True), grad)"}
"""

KERNELS = """\
#include "NS.h"
#define KERNEL(name, args, statement) fr_status name##_cpu(fr_context *ctx, const NS_##args *a) { \\
    for (int64_t i = 0, kept = 0; i < a->N; i++) { statement; (void)kept; } return FR_OK; }
#define AT(t) ((float *)a->t.data)[i]
#define PARTS for (int p = 0; p < a->parts.size; p++)
KERNEL(cube, cube_args, AT(out) = AT(x) * AT(x) * AT(x))
KERNEL(triple, triple__args, AT(x) *= 3)
KERNEL(times, times__args, AT(x) *= AT(y))
KERNEL(halves, halves_args, AT(square) = AT(x) * AT(x); AT(negative) = -AT(x); ((int64_t *)a->sign.data)[i] = AT(x) > 0)
KERNEL(total, total_args, AT(out) = 0; PARTS AT(out) += (p + 1) * AT(parts.data[p]))
KERNEL(triple_each, triple_each__args, PARTS AT(parts.data[p]) *= 3)
KERNEL(positives, positives_args, if (AT(x) > 0) ((float *)a->out.data)[kept++] = AT(x))
fr_status count(fr_context *ctx, NS_positives_args *a) {
    a->Kept = 0;
    for (int64_t i = 0; i < a->N; i++) a->Kept += AT(x) > 0;
    return FR_OK;
}
"""

PLAIN = types.SimpleNamespace(
    cube=lambda x: x**3,
    triple_=lambda x: x.mul_(3),
    times_=lambda x, y: x.copy_(x.clone() * y),
    halves=lambda x: (x * x, -x, (x > 0).long()),
    total=lambda parts: sum((i + 1) * part for i, part in enumerate(parts)),
    triple_each_=lambda parts: [part.mul_(3) for part in parts],
    positives=lambda x: x[x > 0],
)


def functional(ops, x, y):
    return ops.cube(x)


def in_place(ops, x, y):
    ops.triple_(x)
    return x


def in_place_with_its_old_value(ops, x, y):
    ops.times_(x, y)
    return x


def on_a_view(ops, x, y):
    ops.times_(x[1::2], y[:3])
    return x


def on_a_dense_view(ops, x, y):
    ops.times_(x[:3], y[:3])
    return x


def several_results(ops, x, y):
    square, negative, sign = ops.halves(x)
    return square * y + negative * sign


def a_list(ops, x, y):
    return ops.total([x, y, x])


def a_written_list(ops, x, y):
    ops.triple_each_([x, y])
    return x + 2 * y


def a_size_from_data(ops, x, y):
    return ops.positives(x).square().sum() * y


KINDS = [
    functional,
    in_place,
    in_place_with_its_old_value,
    on_a_view,
    on_a_dense_view,
    several_results,
    a_list,
    a_written_list,
    a_size_from_data,
]
WRITERS = [in_place, in_place_with_its_old_value, on_a_view, on_a_dense_view, a_written_list]


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def exported(function):
    return torch.export.export(Module(function), (torch.ones(6), torch.ones(6))).module()


MODES = {
    "eager": lambda function: function,
    "aot_eager": lambda function: compiled(function, "aot_eager"),
    "inductor": compiled,
    "break before": lambda function: compiled(function, "aot_eager", fullgraph=False),
    "break after": lambda function: compiled(function, "aot_eager", fullgraph=False),
    "export": exported,
    "checkpoint": lambda function: lambda x, y: checkpoint(function, x, y, use_reentrant=False),
    "compiled checkpoint": lambda function: compiled(MODES["checkpoint"](function), "aot_eager"),
}


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("matrix"), "matrix")
    project.write("ops.yaml", MANIFEST)
    project.write("kernel.c", KERNELS)
    return project.load()


def outcome(function):
    leaves = torch.randn(2, 6, generator=torch.Generator().manual_seed(1)).requires_grad_()
    x, y = leaves[0] * 2, leaves[1] + 1
    result = function(x, y)
    loss = sum((value * torch.linspace(i + 1, -1, 6)).sum() for i, value in enumerate([result, x, y]))
    return result, x, y, torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize(
    "mode", [pytest.param(mode, marks=pytest.mark.slow) if mode == "inductor" else mode for mode in MODES]
)
@pytest.mark.parametrize("place", ["inputs", pytest.param("intermediates", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_values_and_gradients(ops, kind, place, mode):
    if "checkpoint" in mode and place == "inputs" and kind in WRITERS:
        pytest.skip("a function that writes its input cannot be run again, in PyTorch either")

    def program(library):
        def function(x, y):
            if place == "intermediates":
                x, y = x - 0.5, y * 2
            if mode == "break before":
                torch._dynamo.graph_break()
            result = kind(library, x, y)
            if mode == "break after":
                torch._dynamo.graph_break()
            return result.sin()

        return function

    torch.testing.assert_close(outcome(MODES[mode](program(ops))), outcome(program(PLAIN)))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mapped", [False, True])
def test_backward_reads_the_old_value_of_a_view_of_an_input(ops, mapped, dynamic):
    def program(library):
        def function(x, y):
            write = torch.vmap(library.times_, out_dims=None) if mapped and library is ops else library.times_
            write(*(t[:4].view(2, 2) if mapped else t[:4] for t in (x, y)))
            return x.sin()

        return function

    torch.testing.assert_close(outcome(compiled(program(ops), dynamic=dynamic)), outcome(program(PLAIN)))


def in_forward_mode(library, x, y):
    tangent = torch.func.jvp(lambda t: (library.times_(t, y[:4]), t)[1], (x[:4],), (y[2:].cos(),))[1]
    return torch.cat([tangent, y[4:]])


def under_func_grad(library, x, y):
    return torch.func.grad(lambda w, t: (library.times_(t[:4], w[:4]), t.square().sum())[1])(y, x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [in_forward_mode, under_func_grad], ids=lambda kind: kind.__name__)
def test_backward_reads_the_old_value_under_a_transform(ops, kind):
    torch.testing.assert_close(
        outcome(compiled(lambda x, y: kind(ops, x, y), dynamic=False)),
        outcome(lambda x, y: kind(PLAIN, x, y)),
    )


@pytest.mark.slow
def test_backward_reads_the_old_value_of_a_subclass(ops):
    def gradients(function):
        x, y = (TwoTensor(torch.arange(6.0) + i, torch.arange(6.0) * 2).requires_grad_() for i in (1, 2))
        return [(grad.a, grad.b) for grad in torch.autograd.grad(function(x * 2, y + 1).sum(), (x, y))]

    def program(library):
        return lambda x, y: (library.times_(x[:4], y[:4]), x.sin())[1]

    torch.testing.assert_close(gradients(compiled(program(ops), dynamic=False)), gradients(program(PLAIN)))


COPIES = [
    torch.clone,
    lambda v: v * 1,
    lambda v: torch.cat([v]),
    lambda v: v.repeat(1),
    lambda v: torch.empty_like(v).copy_(v),
]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_a_copy_of_a_view_starts_from_the_views_values(ops, dynamic):
    def program(library, x):
        results = []
        for view in (x, x[2:6], x[1::2], x.cumsum(0)[3:]):
            for copy in COPIES:
                whole, part = copy(view), copy(view)
                library.triple_(whole)
                library.triple_(part[1:])
                results += [whole + 1, part + 1]
        return results

    x = torch.arange(20.0)[8:]
    torch.testing.assert_close(compiled(lambda x: program(ops, x), dynamic=dynamic)(x), program(PLAIN, x))
    assert x.tolist() == list(range(8, 20))
