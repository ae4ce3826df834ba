"""A program's results have stock's strides and share what stock's share, at no more cost in memory."""

import dataclasses

import pytest
import torch
from torch import nn

import ferrule
from model_support import is_one_program, with_operators
from programs import Function, assert_agree, both, ran_in_c
from support import python


@pytest.mark.parametrize("has_step", [False, True])
def test_a_write_through_a_reshape_that_copies_only_sometimes(has_step):
    def call(self, x):
        y = x * 2
        y.reshape(-1)[:5] = x[0, 0]
        z = x * 3
        z.reshape(-1)[::3] = 0
        return y, z if self.has_step else x

    stock, fast = both(Function(call, has_step=has_step))
    for x in (torch.randn(4, 3).t(), torch.randn(3, 4), torch.randn(6, 1).t(), torch.randn(5, 2).t()):
        assert_agree(stock, fast, x)
        assert has_step or "own code" not in ferrule.describe(fast)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: (x * 2).contiguous(memory_format=torch.channels_last),
        lambda self, x: x.sin() + 1,
        lambda self, x: x.permute(0, 2, 3, 1) * 2,
        lambda self, x: (x * 2)[:, 1:].transpose(0, 2),
    ],
)
def test_strides(function):
    stock, fast = both(Function(function))
    for shape in ((1, 2, 1, 1), (2, 3, 4, 5), (3, 4, 2, 2)):
        for form in (torch.contiguous_format, torch.channels_last):
            x = torch.randn(shape).contiguous(memory_format=form)
            got, wanted = fast(x), stock(x)
            torch.testing.assert_close(got, wanted, check_stride=shape[0] > 1)
            assert ran_in_c(fast)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x.clone().chunk(2),
        lambda self, x: (*self.state.clone(), x * 2),
        lambda self, x: (*torch.zeros(2, 1), x * 2),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_views_of_a_copy_are_fresh_memory(function, is_compiled):
    stock, fast = both(Function(function, state=torch.ones(2, 1)))
    model, x = torch.compile(stock, backend="ferrule") if is_compiled else fast, torch.ones(2, 1)
    wanted = stock(x)
    for _ in range(3):
        got = model(x)
        torch.testing.assert_close(got, wanted)
        for part in got:
            part.add_(5)
    assert x.eq(1).all() and (is_compiled or not isinstance(fast.forward.captured.latest, str))
    torch.compiler.reset()


@torch.no_grad()
def test_a_parameter_as_a_result():
    policy = Function(
        lambda self, x: (self.mean(x), self.log_std),
        mean=nn.Linear(3, 2),
        log_std=nn.Parameter(torch.zeros(2)),
    )
    fast = ferrule.accelerate(policy)
    for _ in range(2):
        assert fast(torch.randn(4, 3))[1] is fast.log_std and is_one_program(fast)


def test_the_least_of_a_size_and_a_number_when_compiled():
    def head(x):
        return x[: min(x.shape[0], 3)] * 2

    compiled = torch.compile(head, backend="ferrule", dynamic=True, fullgraph=True)
    for rows in (5, 2, 7):
        x = torch.randn(rows, 4)
        got, used = with_operators(compiled, x)
        assert torch.equal(got, head(x)) and used == {"ferrule::evaluate_"}


def test_a_function_that_gives_nested_results():
    stock, fast = both(Function(lambda self, x: (torch.histogramdd(x, bins=[2, 3])[1][0] * 2, x * 2)))
    for _ in range(3):
        assert_agree(stock, fast, torch.randn(9, 2))


@dataclasses.dataclass
class Output:
    value: torch.Tensor
    labels: list


def test_a_result_holds_the_objects_that_were_there_before():
    fast = ferrule.accelerate(
        Function(lambda self, x, given: (Output(x * 2, self.labels), given), labels=["a"])
    )
    for _ in range(3):
        fast.labels, given = ["a"], [1]
        output, same = fast(torch.ones(1), given)
        assert output.labels is fast.labels and same is given and is_one_program(fast)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_with_padding(has_norm):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8) if has_norm else None)
    stock, fast = both(
        Function(lambda self, x, mask: self.encoder(x, src_key_padding_mask=mask), encoder=encoder)
    )
    for _ in range(3):
        assert_agree(stock, fast, torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]]))


@pytest.mark.parametrize("has_effect", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_pytorchs_fast_paths_stay_on(has_effect):
    def call(self, x, mask):
        self.calls += has_effect
        return self.attention(x, x, x)[0].view(-1, 8), self.encoder(x, src_key_padding_mask=mask)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    stock, fast = both(
        Function(call, calls=0, encoder=encoder, attention=nn.MultiheadAttention(8, 2, batch_first=True))
    )
    for _ in range(3):
        assert_agree(stock, fast, torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]]))


@pytest.mark.parametrize("order", [1, -1])
def test_one_channel_may_be_channels_last(order):
    def call(self, x):
        y = self.convolution(x)
        y.flatten(1).relu_()
        return y, x.contiguous(memory_format=torch.channels_last) * 2

    stock, fast = both(Function(call, convolution=nn.Conv2d(1, 4, 1)))
    for x in (torch.randn(2, 1, 4, 4), torch.randn(2, 4, 4, 1).permute(0, 3, 1, 2))[::order]:
        torch.testing.assert_close(fast(x)[0], stock(x)[0], check_stride=True)
        assert ran_in_c(fast)


def test_a_fresh_list_that_is_stored_and_returned():
    def call(self, x):
        self.log = []
        return x * 2, self.log

    fast = ferrule.accelerate(Function(call, log=[]))
    assert all(fast(torch.ones(1))[1] is fast.log for _ in range(3))


@pytest.mark.slow
def test_what_pytorch_runs_takes_no_more_memory_than_in_stock():
    script = """
import re, sys, torch, ferrule
from torch import nn
layers = [m for _ in range(12) for m in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval().requires_grad_(False)
model = ferrule.accelerate(model) if sys.argv[1] == "fast" else model
x, peak = torch.randn(2, 4, 1024, 1024), lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
model(x[..., :8, :8].contiguous())
before = peak()
model(x)
print((peak() - before) * 1024 / x.nbytes)
assert sys.argv[1] == "stock" or "1 program" in ferrule.describe(model)
"""
    fast, stock = (float(python(script, kind).stdout) for kind in ("fast", "stock"))
    assert fast < stock + 0.5
