"""Any module's own code as a program, against the same module in PyTorch."""

import collections
import concurrent.futures
import enum
import json
import math
import operator
import os
import signal
import threading
import time

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import ferrule
from ferrule._capture.replay import Replay
from model_support import is_one_program, with_operators
from programs import Function, assert_agree, both, ran_in_c
from support import python, raises


class PeakNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(width))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.abs().amax(-1, keepdim=True) + 0.1) * (1 + self.gain)


class NovelBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, PeakNorm(width)
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 70), nn.Linear(70, width, bias=False)

    def forward(self, x):
        q, k, v = self.mix(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2)) / math.sqrt(2)
        wide = self.up(self.norm(x))
        return x + self.down(wide + torch.sin(wide) ** 2 * torch.sigmoid(-wide))


def novel(depth=3, width=48):
    return nn.Sequential(
        nn.Embedding(50, width), *(NovelBlock(width, 4) for _ in range(depth)), nn.Linear(width, 50)
    )


def test_a_new_architecture_runs_wholly_in_c_at_any_size(tier):
    stock, fast = both(novel())
    assert_agree(stock, fast, torch.randint(50, (2, 9)))
    first = fast.forward.captured.latest
    for shape in ((1, 1), (3, 70), (1, 2)):
        assert_agree(stock, fast, torch.randint(50, shape))
    assert is_one_program(fast) and fast.forward.captured.latest is first and not first.in_torch
    assert "sin(" in ferrule.describe(fast, listing=True)


def test_a_bad_input_raises_the_modules_own_error_and_the_next_call_works():
    stock, fast = both(novel())
    assert_agree(stock, fast, torch.randint(50, (2, 9)))
    with raises("index out of range", IndexError):
        fast(torch.full((2, 9), 50))
    assert_agree(stock, fast, torch.randint(50, (2, 9)))


def test_threads_share_a_program():
    stock, fast = both(novel())
    inputs = [torch.randint(50, (1 + i % 3, 2 + 7 * i)) for i in range(24)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, inputs))
    torch.testing.assert_close(results, list(map(stock, inputs)), rtol=1e-4, atol=1e-4)
    assert_agree(stock, fast, inputs[1])
    assert is_one_program(fast)


def test_ctrl_c_stops_a_program_between_steps():
    def repeat(self, x):
        for _ in range(400):
            x = torch.tanh(self.layer(x))
        return x

    fast = ferrule.accelerate(Function(repeat, layer=nn.Linear(512, 512)))
    fast(torch.randn(2, 512))
    assert is_one_program(fast)
    with ferrule.profile() as profile, pytest.raises(KeyboardInterrupt):

        def interrupt():
            while not profile.rows:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        fast(torch.randn(4096, 512))
    assert 0 < sum(row.calls for row in profile.rows) < 400


@pytest.mark.slow
def test_memory_is_linear_in_the_prompt_and_does_not_grow_with_depth():
    script = """
import re, torch, transformers, ferrule
config = transformers.MistralConfig(
    vocab_size=9, hidden_size=64, intermediate_size=64, num_hidden_layers=12, num_attention_heads=2,
    num_key_value_heads=2, sliding_window=8)
model, tokens = ferrule.accelerate(transformers.MistralModel(config)), torch.ones(1, 1 << 15, dtype=torch.long)
model(tokens[:, :20], use_cache=False)
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
hidden = model(tokens, use_cache=False).last_hidden_state
print((peak() - before) * 1024 / hidden.nbytes)
"""
    # Live at once: the residual, the queries, keys and values, two of them rotated, and attention's result.
    assert 1 < float(python(script).stdout) < 12


def test_what_has_no_rule_runs_in_pytorch_between_two_programs():
    stock, fast = both(
        Function(lambda m, x: m.b(m.a(x).sort(-1).values), a=nn.Linear(8, 9), b=nn.Linear(9, 3))
    )
    for rows in (4, 5, 1):
        assert_agree(stock, fast, torch.randn(rows, 8))
    assert "2 programs" in ferrule.describe(fast) and "1 sort" in ferrule.describe(fast)


def test_a_users_operator_is_a_step(zoo):
    def call(self, x):
        y = self.layer(x)
        ferrule.ops.lora_add_(x, self.down, self.up, torch.zeros(x.shape[0], dtype=torch.long), y)
        return zoo.mul(y, y) + 1

    stock, fast = both(
        Function(call, layer=nn.Linear(8, 5), down=torch.randn(1, 2, 8), up=torch.randn(1, 5, 2))
    )
    for rows in (4, 7):
        assert_agree(stock, fast, torch.randn(rows, 8))
    assert is_one_program(fast) and "::mul(" in ferrule.describe(fast, listing=True)


def count_calls(self, x):
    self.calls += 1
    return x * self.calls


def keep_the_last(self, x):
    self.history.append(x * 2)
    return sum(self.history)


def update_a_buffer(self, x):
    return self.total.add_(x.sum()) + x


def write_through_a_view(self, x):
    y = x * 2
    y[:, 0] = 7
    y[..., 1:].mul_(3)
    return y


def write_what_a_view_shows(self, x):
    y = x * 2
    row = y[0]
    y += 1
    return row + 0


def fill_in_slices(self, x):
    y, z = x.new_empty(x.shape[0] + 1, 8), self.layer(x)
    y[1:, :6].copy_(z)
    y[1:, 6:] = z[:, :1]
    y[:1] = z[:1, :1]
    y[1:] += z[:, :1]
    z += 1
    return y, z


def write_the_argument(self, x):
    return x.relu_() + 1, x


def keep_a_size(self, x):
    if x.shape[0] > self.calls:
        self.calls, self.history = x.shape[0], {"shape": x.shape}
    return x / self.calls + torch.zeros(self.history["shape"])[:1]


def write_a_reshape(self, x):
    y = self.layer(x)[:, :3]
    y.flatten().view_as(y)[0] = 3
    return y * 1


class Channels(enum.IntEnum):
    SIX = 6


def ask_the_type_of_a_size(self, x):
    rows = x.shape[0]
    kind = type(rows)
    return x * (2 if kind is int else 3)


def root_or_one(self, x):
    try:
        scale = float(numpy.sqrt(x.shape[1]))
    except TypeError:
        scale = 1
    return x / scale


def use_a_size_after_a_write(self, x):
    rows, width = x.shape
    return x.relu_() * len(json.dumps([rows, width]))


def keep_sizes_in_other_holders(self, x):
    self.history = collections.deque([x.shape[0]]), {x.shape[0]}
    return x * 2


def under_contexts(self, x):
    with torch.device("cpu"), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return x * 2 + torch.ones(6)


def repeat_a_list_in_place(self, x):
    first = second = [1.0]
    first *= x.shape[1]
    return x * len(second)


IN_C = [
    lambda self, x: x @ self.layer.weight.T,
    lambda self, x: (x * 1e8).long() + 1,
    repeat_a_list_in_place,
    lambda self, x: torch.view_as_complex(self.layer(x)[:, 1:3].clone()).abs(),
    lambda self, x: x * ((numpy.ones(1, numpy.float32) / x.shape[1]).dtype == numpy.float32),
    lambda self, x: self.layer(x).relu().topk(5).indices,
    ask_the_type_of_a_size,
    root_or_one,
    under_contexts,
    lambda self, x: x * x.new(x.size()).fill_(1).sum(0),
    lambda self, x: (
        x * (2 if x.shape[1] == Channels.SIX else 3) + pow(x.shape[1], 2, 5) + x.shape[1].bit_length()
    ),
    lambda self, x: x * (numpy.array(x.shape).dtype == numpy.int64) + hasattr(x.shape[0], "size"),
    lambda self, x: operator.attrgetter("layer.bias")(self) * x + isinstance(x, torch.FloatTensor),
    lambda self, x: (functional.layer_norm(x, (6,)).mean(-1), x.softmax(-1).sum(-1) - 1),
    write_through_a_view,
    fill_in_slices,
    keep_a_size,
    lambda self, x: x * (1 + torch.is_grad_enabled()),
    write_a_reshape,
    lambda self, x: x * {"4": 2, "5": 3}.get(f"{x.shape[0]}", 7),
    lambda self, x: x.bfloat16().mul(90).floor() + (x.bfloat16() * 0 + 0.1 > 0.1),
    lambda self, x: x + 1 if x.sum() > 0 else x - 1,
    lambda self, x: x * x.shape[0] ** -0.5,
    lambda self, x: torch.stack([x[i] * i for i in range(x.size(0))]),
    lambda self, x: self.layer(x)[x[:, 0] > 0] * 2,
    lambda self, x: {"rows": x.shape[0] + 1, "both": [x * 2, x.sum(0)]},
    lambda self, x: (y := self.layer(x).sort(0).values) + torch.arange(y.shape[0]).flip(0)[:, None],
]
IN_PYTORCH = [
    use_a_size_after_a_write,
    keep_sizes_in_other_holders,
    lambda self, x: (y := x * 2) / y.sum_to_size(1, 6),
    count_calls,
    keep_the_last,
    update_a_buffer,
    write_what_a_view_shows,
    write_the_argument,
    lambda self, x: setattr(self.total, "data", self.total.data + 1) or x + self.total,
    lambda self, x: x + numpy.random.rand(),
    lambda self, x: (
        functional.batch_norm(torch.cat([x, x * 2]), self.total, self.total + 1, training=True) + self.total
    ),
    lambda self, x: x * self.layer(x).sum().item(),
    lambda self, x: x[:3] if len(x) % 2 else x[-2:],
    lambda self, x: torch.from_numpy(x.numpy() * 2) + x,
    lambda self, x: x.double() / 3,
    lambda self, x: x + torch.rand(6),
    lambda self, x: x * (1 + torch.is_inference_mode_enabled()) + x.is_inference(),
]


@pytest.mark.parametrize("function", IN_C + IN_PYTORCH, ids=lambda function: function.__name__)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_code_that_a_trace_could_get_wrong(function, mode):
    stock, fast = both(Function(function, calls=0, history=[], total=torch.zeros(6), layer=nn.Linear(6, 6)))
    in_c = 0
    for seed, rows in enumerate([4] * 8 if function is keep_the_last else [4, 4, 4, 5, 1, 2, 4, 9, 4, 4]):
        x, results = torch.randn(rows, 6), []
        for model in (fast, stock):
            torch.manual_seed(seed)
            numpy.random.seed(seed)
            with mode():
                results.append(model(x.clone()))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        in_c += ran_in_c(fast)
    assert json.dumps([[*held] for held in fast.history] if function is keep_sizes_in_other_holders else [])
    assert in_c >= 7 if function in IN_C else not in_c, ferrule.describe(fast)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: (x.clone(), x[:, :3].clone(), x.t().contiguous(), x[1:], x),
        lambda self, x: (
            self.layer.bias.clone(),
            self.layer.bias.expand(x.shape[0], -1).contiguous(),
            self.layer.bias,
        ),
        lambda self, x: (z := self.layer(x), z.clone(), z[0], torch.ones(3)),
    ],
)
def test_results_share_the_memory_that_they_share_in_pytorch(function):
    def sharing(model, x):
        results = model(x)
        storages = [t.untyped_storage().data_ptr() for t in (x, model.layer.bias, *results, *model(x))]
        return [storages.index(storage) for storage in storages], [t.is_contiguous() for t in results]

    stock, fast = both(Function(function, layer=nn.Linear(6, 6)))
    for rows in (4, 5):
        assert sharing(fast, torch.randn(rows, 6)) == sharing(stock, torch.randn(rows, 6))
        assert "1 program" in ferrule.describe(fast)


def test_a_call_that_gave_its_operand_at_other_sizes():
    stock, fast = both(
        Function(lambda self, x: (y := x * 2, torch.broadcast_tensors(y, torch.ones(2, 1))[0]))
    )
    for rows in (2, 1, 2):
        assert_agree(stock, fast, torch.randn(rows, 3))


@pytest.mark.parametrize("kind", [nn.RNN, nn.RNNCell])
def test_recurrent_layers_run_beside_a_program(kind):
    stock, fast = both(
        Function(lambda self, x: self.head(self.cell(x)[0]), cell=kind(3, 4), head=nn.Linear(4, 2))
    )
    for rows in (5, 2):
        assert_agree(stock, fast, torch.randn(rows, 3))
        assert ran_in_c(fast), ferrule.describe(fast)


def test_a_call_that_raises_has_its_effects_once():
    def call(self, x):
        self.calls += 1
        if self.writes:
            x += 1
        raise KeyError

    for writes in (False, True):
        fast, x = ferrule.accelerate(Function(call, calls=0, writes=writes)), torch.zeros(1)
        with pytest.raises(KeyError):
            fast(x)
        assert (fast.calls, x.item()) == (1, writes)


STEPS = [
    lambda x, n: x.transpose(0, -1),
    lambda x, n: x[..., n % 2 :: 2] if x.shape[-1] > 1 else x,
    lambda x, n: x[-1 - n :],
    lambda x, n: x.flatten(0, 1) if x.ndim > 1 else x[None],
    lambda x, n: x.unsqueeze(n % x.ndim).repeat_interleave(2, n % x.ndim) if x.ndim < 5 else x,
    lambda x, n: torch.cat([x, -x], n % x.ndim),
    lambda x, n: torch.stack([x, x * 2], -1).sum(-1),
    lambda x, n: x - x.mean(n % x.ndim, keepdim=True),
    lambda x, n: x.softmax(n % x.ndim),
    lambda x, n: x.amax(n % x.ndim) if x.ndim > 1 else x,
    lambda x, n: functional.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x, n: functional.gelu(x, approximate="tanh" if n % 2 else "none"),
    lambda x, n: functional.pad(x, (n, 1), value=0.5),
    lambda x, n: torch.where(x > 0.123, x, 0.123 + (x - 0.123) / 3),
    lambda x, n: x.clone().mul_(n - 1.5).add_(x),
    lambda x, n: (y := x.clone(), y[..., n:].mul_(2), y[:1].copy_(x[-1:]))[0],
    lambda x, n: (y := x * 1, y.__setitem__(slice(n, None), x[:1]))[0],
    lambda x, n: x.cumsum(n % x.ndim),
    lambda x, n: x.topk(1, n % x.ndim).values + x,
    lambda x, n: torch.tanh(x @ x.mT / 9) if x.ndim > 1 else x,
    lambda x, n: x + x[:1].expand_as(x),
    lambda x, n: x[(slice(None),) * min(n, x.ndim - 1) + (torch.tensor([0, -1, 0]),)],
    lambda x, n: x.contiguous().view(x.shape[0], -1).clamp(-1, n),
]


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3), st.booleans()), min_size=1, max_size=7),
    st.lists(st.tuples(*[st.integers(1, 5)] * 2, st.sampled_from([1, 4, 19])), min_size=3, max_size=3),
)
def test_random_functions_at_random_sizes(steps, shapes):
    def call(self, x):
        results = [x := torch.sin(x)]
        for step, n, is_kept in steps:
            results += [x := step(x, n)] * is_kept
        return *results, x

    stock, fast = both(Function(call))
    for shape in shapes:
        assert_agree(stock, fast, torch.randn(shape))
        assert isinstance(fast.forward.captured.latest, Replay), ferrule.describe(fast)


def test_the_backend_of_torch_compile():
    model = novel().eval()
    compiled = torch.compile(model, backend="ferrule", dynamic=True, fullgraph=True)
    with torch.no_grad():
        for shape in ((2, 9), (3, 5), (4, 30)):
            tokens = torch.randint(50, shape)
            got, used = with_operators(compiled, tokens)
            torch.testing.assert_close(got, model(tokens), rtol=1e-4, atol=1e-4)
            assert used >= {"ferrule::attention", "ferrule::evaluate_", "ferrule::matmul"}
    got, used = with_operators(compiled, tokens)
    gradients = (
        torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in (got, model(tokens))
    )
    torch.testing.assert_close(*gradients)
    assert not used
