"""The calls with which sparse attention chooses its keys, and others that index, as parts of one program."""

import sys

import numpy
import pytest
import torch

from ferrule import ops
from model_support import is_one_program
from programs import Function, assert_agree, both

pytestmark = pytest.mark.filterwarnings("error:Ferrule")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="PyTorch orders ties otherwise")


def whole(x):
    return (x * 2).long()


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


CALLS = [
    lambda x: whole(x).cummax(1),
    lambda x: torch.searchsorted(
        whole(x).abs().cumsum(-1), whole(x)[..., :2] * 3, right=True, out_int32=True
    ),
    lambda x: torch.searchsorted(torch.arange(x.shape[1]), whole(x)),
    pytest.param(lambda x: x.relu().floor().topk(min(x.shape[1], 5), 1), marks=on_linux),
    lambda x: x.scatter_add(1, whole(x).abs() % x.shape[1], x * 2),
    lambda x: x.scatter_add(1, (whole(x)[..., :1] % 2).expand_as(x), x * 2),
    lambda x: x.index_copy(1, torch.tensor([2, 0]), x[:, :2] * 2),
    lambda x: put(x, (slice(None), torch.tensor([-1])), x[:, :1] * 2),
    lambda x: put(x, (torch.arange(len(x))[:, None], whole(x)[:, :1, 0] % 2), 7),
    lambda x: put(x, (..., slice(1, None), torch.tensor([0, 2])), x[0, 0, :2]),
    lambda x: torch.atleast_2d(x[0, 0]) + torch.atleast_2d(x),
    lambda x: x @ torch.cat([x, x[:, :1]], 1).view(len(x), x.shape[1] + 1, -1)[:, :4],
    lambda x: torch.einsum("ijk->kij", x) + 1,
    lambda x: torch.eye(x.shape[1], 4) * x * numpy.sqrt(2),
    lambda x: torch.arange(x.shape[1], 0, -1.0, dtype=torch.int64)[:, None] + x,
    lambda x: torch._check_tensor_all(x < 100) or x + 1,
]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_is_one_program(call):
    stock, fast = both(Function(lambda self, x: call(x)))
    for shape in ((2, 3, 4), (3, 40, 4), (1, 7, 4)):
        assert_agree(stock, fast, torch.randn(shape))
        assert is_one_program(fast)


@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize("name", ["index_copy", "scatter_add"])
def test_an_index_that_pytorch_refuses(name, index):
    _, fast = both(Function(lambda self, x, ids: getattr(x, name)(0, ids, x[:1])))
    fast(torch.ones(3), torch.tensor([1]))
    assert is_one_program(fast)
    with pytest.raises((IndexError, RuntimeError)):
        fast(torch.ones(3), torch.tensor([index]))


@on_linux
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 2, 4, 17, 18, 64, 129, 1000, 5000])
def test_ties_are_chosen_as_in_pytorch(length, dtype):
    x = (torch.randn(40, length) * torch.rand(40, 1) * 9).round().to(dtype)
    x[0, ::3], x[1, ::2] = torch.nan, -torch.inf
    # Organ pipes and saws make poor pivots.
    x[2], x[3] = (torch.arange(length) - length // 2).abs(), torch.arange(length) % max(length // 2, 1)
    x[4] = -x[2]
    for k in {0, 1, 2, length // 64, length // 64 + 1, length // 3, length - 1, length} & {
        *range(length + 1)
    }:
        torch.testing.assert_close(ops.select_largest(x, k), tuple(x.topk(k)), rtol=0, atol=0, equal_nan=True)
