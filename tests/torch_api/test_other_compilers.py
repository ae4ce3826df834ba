"""Compiled autograd and TorchScript, which take an operator as they do one from torch.library.custom_op."""

import io

import pytest
import torch

import ferrule
from ferrule import ops
from support import GraphLog, needs_torchscript, raises

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def in_place(zoo, x, y):
    zoo.mul_(x := x.clone(), y)
    return x


PROGRAMS = {
    "formulas": lambda zoo, x, y: ops.fma(x, y[0], ops.fma(y, y, x)),
    "operators in formulas": lambda zoo, x, y: zoo.mul(x, y),
    "the contract's names": lambda zoo, x, y: zoo.moments(x * y)[1],
    "a list": lambda zoo, x, y: zoo.stack([x[0], y[1]], None),
    "a write": in_place,
    "the reference": lambda zoo, x, y: ops.rms_norm(x, y[0], 1e-6),
}


def compiled_gradients(loss, leaves, backend):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True)):
        return torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_autograd_makes_one_graph_for_every_step(zoo, name):
    torch.compiler.reset()
    log = GraphLog()
    for _ in range(2):
        leaves = [torch.randn(2, 3, requires_grad=True) for _ in range(2)]
        first, second = (PROGRAMS[name](zoo, *leaves).square().sum() for _ in range(2))
        torch.testing.assert_close(
            compiled_gradients(first, leaves, log), torch.autograd.grad(second, leaves)
        )
    assert len(log.graphs) == 1


def test_compiled_autograd_tells_calls_apart_by_their_operator_and_numbers(demo):
    torch.compiler.reset()
    x, weight = torch.ones(2, requires_grad=True), torch.ones(2)
    for alpha in (2.0, 3.0, 4.0):
        (grad,) = compiled_gradients(demo.scale_rows(x, weight, alpha).sum(), [x], "aot_eager")
        assert grad.tolist() == [alpha] * 2


class Block(torch.nn.Module):
    def forward(self, x, cache):
        y = ferrule.ops.fma(x, x, ops.hadamard_transform(x, scale=2.0))
        ops.update_cache(y.view(1, 1, 1, 4), cache, 1)
        return ops.prepare_softmax_online(y, dim=-1)[1]


@needs_torchscript
def test_a_scripted_module_calls_the_operators():
    x, file = torch.randn(4, requires_grad=False), io.BytesIO()
    torch.jit.save(torch.jit.script(Block()), file)
    scripted, caches = torch.jit.load(io.BytesIO(file.getvalue())), torch.zeros(2, 1, 2, 1, 4)
    assert "ferrule::fma" in str(scripted.graph)
    assert torch.equal(scripted(x, caches[0]), Block()(x, caches[1])) and torch.equal(*caches)
    with raises("update_cache: "):
        scripted(x, caches[0, :, :1])
