"""Each rule that becomes a formula, on tiny, huge, constant and cancelling inputs.

A program is traced on ordinary numbers, so nothing at run time would notice a fault on these. An element passes if
it is within a relative error of stock's, or of float64's where stock itself is further off."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import ferrule
from ferrule._capture import formula_rules, index_rules, reduction_rules
from ferrule._capture.rules import RULES
from ferrule._torch import private
from integer_cases import CASES
from model_support import is_one_program
from numerics import FLOATS

WIDTH = 75
SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.1,
    0.5,
    2,
    3,
    -3,
    20,
    88,
    -88,
    104,
    -104,
    257,
    65504,
    math.inf,
    -math.inf,
    math.nan,
]


def hard_rows(seed):
    generator = torch.Generator().manual_seed(seed)

    def normal():
        return torch.randn(WIDTH, generator=generator)

    scales = [1e-42, 1e-30, 1e-19, 1e-8, 1e-4, 0.02, 0.4, 1, 3, 10, 40, 1e3, 1e9, 5e18, 1e30, 5e37]
    rows = [normal() * scale for scale in scales]
    rows += [torch.full([WIDTH], value) for value in (0, 1e-30, 0.1, -777.7, 1234567.9, 1e18 / 3, 3e37)]
    rows += [mean + normal() * spread for mean, spread in ((1, 1e-6), (1000, 0.01), (-3e6, 1), (1e19, 1e14))]
    rows += [torch.linspace(-14, 14, WIDTH), normal().index_fill(0, torch.tensor(0), 1e7)]
    rows += [normal().index_fill(0, torch.tensor(3), value) for value in SPECIAL[-3:]]
    rows += [
        torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), [WIDTH], generator=generator)] for _ in range(12)
    ]
    return torch.stack(rows)


def named(names):
    return {name: getattr(torch, name, None) or getattr(functional, name) for name in names.split()}


def gelu(x):
    """Stock's forms cancel in the lower tail, even in float64."""
    return x / 2 * torch.erfc(-x / math.sqrt(2)) if x.dtype == torch.float64 else functional.gelu(x)


def gelu_tanh(x):
    if x.dtype == torch.float64:
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return functional.gelu(x, approximate="tanh")


OF_ONE = named(
    "neg abs sqrt rsqrt exp expm1 log log1p sin cos tanh erf floor sigmoid relu silu square reciprocal "
    "leaky_relu elu logsigmoid mish softplus zeros_like ones_like ceil sign isnan isinf isfinite "
    "logical_not tril triu hardtanh relu6 hardsigmoid hardswish"
) | {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "leaky_relu_steep": lambda x: functional.leaky_relu(x, -3),
    "elu_alpha": lambda x: functional.elu(x, -0.5),
    "softplus_beta": lambda x: functional.softplus(x, -0.25, 2),
    "prelu": lambda x: functional.prelu(x, x.new_full([1], 0.25)),
    "glu": lambda x: functional.glu(x[..., 1:]),
    "batch_norm": lambda x: functional.batch_norm(x, x.new_zeros(WIDTH), x.new_full([WIDTH], 3)),
    "rsub": lambda x: 1 - x,
    "rdiv": lambda x: 3 / x,
    "rpow": lambda x: 2**x,
    "tiny_factor": lambda x: x * 1e-30,
    "by_zero": lambda x: x / -0.0,
    "clamp": lambda x: x.clamp(-0.1, 7),
    "clamp_crossed": lambda x: x.clamp(2, 1),
    "clamp_min": lambda x: x.clamp_min(1e-4),
    "clamp_max": lambda x: x.clamp_max(-1e-4),
    "to_bool": lambda x: x.bool(),
    "full_like": lambda x: torch.full_like(x, 1e-4),
    "full": lambda x: x * torch.full([1], 3.0, dtype=x.dtype) * x.new_full([1], 0.5),
    "ones": lambda x: x * torch.ones(1, dtype=x.dtype) * x.new_ones(1),
    "zeros": lambda x: x + torch.zeros(1, dtype=x.dtype) + x.new_zeros(1),
    **{f"pow_{n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 7, math.inf)},
}
OF_TWO = named("add sub mul div pow maximum minimum gt ge lt le eq ne") | {
    "add_alpha": lambda x, y: torch.add(x, y, alpha=0.5),
    "sub_alpha": lambda x, y: torch.sub(x, y, alpha=-0.25),
    "addcmul": lambda x, y: torch.addcmul(x.abs(), y, y, value=0.5),
    "clamp_by_tensors": lambda x, y: x.clamp(y, y.abs()),
    "where": lambda x, y: torch.where(x > y, x, 0.5),
    "where_method": lambda x, y: x.where(~(x < 0), y),
    "masked_fill": lambda x, y: x.masked_fill((x > 0) & (y > 0) | (y == 0), -math.inf),
}
# One rounding more or less changes these entirely, so only stock's answer passes.
ROUNDING_DECIDES = {
    "equals_number": lambda x, y: x == 0.1,
    "equals_scalar": lambda x, y: x == torch.full((), 0.1),
    "clamped_to_bound": lambda x, y: x.clamp(min=0.1) >= 0.1,
    "absorbed_term": lambda x, y: x + y + y > x,
    "floor_of_chain": lambda x, y: (x * 3 * 7 * y).floor(),
    "underflow_to_bool": lambda x, y: (x * y * 1e4).bool(),
    "sine_of_product": lambda x, y: (x * y).sin(),
    "cosine_of_positions": lambda x, y: (x * torch.arange(1001, 1001 + WIDTH)).cos(),
}


def sum_of_sizes(x):
    return x.abs().sum(-1).nan_to_num(0, 0)


def largest_in_row(x):
    return x.abs().amax(-1, keepdim=True).nan_to_num(0, 0)


# With each, the size of the terms that may cancel in it, given the input and the result.
OF_ROWS = {
    "sum": (lambda x: x.sum(-1), lambda x, result: sum_of_sizes(x)),
    "sum_in_float32": (lambda x: x.sum(-1, dtype=torch.float32), lambda x, result: sum_of_sizes(x)),
    "mean": (lambda x: x.mean(-1), lambda x, result: sum_of_sizes(x) / x.shape[-1]),
    "amax": (lambda x: x.amax(-1), None),
    "amin": (lambda x: x.amin(-1), None),
    "var": (lambda x: x.var(-1), None),
    "var_biased": (lambda x: x.var(-1, False, True), None),
    "var_corrected": (lambda x: x.var(-1, correction=WIDTH - 0.5), None),
    "norm": (lambda x: x.norm(dim=-1), None),
    "std": (lambda x: x.std(-1), None),
    "vector_norm": (lambda x: torch.linalg.vector_norm(x, dim=-1), None),
    "weight_norm": (lambda x: getattr(torch, private.WEIGHT_NORM)(x, x.new_full([len(x), 1], 3), 0), None),
    "logsumexp": (lambda x: x.logsumexp(-1), lambda x, result: 1),
    "norm_1": (lambda x: x.norm(1, -1), None),
    "normalize": (functional.normalize, None),
    "softmax": (lambda x: x.softmax(-1), None),
    "log_softmax": (lambda x: x.log_softmax(-1), lambda x, result: 0.05),
    "layer_norm": (
        lambda x: functional.layer_norm(x, [x.shape[-1]]),
        lambda x, result: largest_in_row(result),
    ),
    "layer_norm_eps": (
        lambda x: functional.layer_norm(x, [x.shape[-1]], eps=1e-12),
        lambda x, result: largest_in_row(result),
    ),
    "rms_norm": (lambda x: functional.rms_norm(x, [x.shape[-1]], eps=1e-6), None),
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def on_each_tier(function, *inputs):
    """The program's results."""
    fast, before = ferrule.accelerate(Function(function).eval()), ferrule.cpu_tier()
    fast(*((torch.rand(x.shape) + 0.5).to(x.dtype) for x in inputs))
    results = []
    try:
        for tier in ferrule.cpu_tiers():
            ferrule.set_cpu_tier(tier)
            with ferrule.profile() as profile:
                results.append(fast(*inputs))
            assert profile.rows
    finally:
        ferrule.set_cpu_tier(before)
    assert is_one_program(fast)
    return results


def is_near(got, wanted, terms):
    if got.dtype == torch.bool:
        return got == wanted
    facts = torch.finfo(got.dtype)
    got, wanted = got.double(), wanted.to(got.dtype).double()
    allowed = max(2e-5, facts.eps) * (wanted.abs() + terms) + max(facts.tiny * facts.eps, 2e-37)
    return (
        (got == wanted)
        | (got.isnan() & wanted.isnan())
        | (wanted.isfinite() & ((got - wanted).abs() <= allowed))
    )


def assert_accurate(function, *inputs, terms=None, only_stock=False):
    stock = function(*inputs)
    exact = stock if only_stock else function(*(x.double() for x in inputs))
    terms = terms(inputs[0].double(), exact) if terms else 0
    for got in on_each_tier(function, *inputs):
        assert (got.dtype, got.shape) == (stock.dtype, stock.shape)
        wrong = ~(is_near(got, stock, terms) | is_near(got, exact, terms))
        assert not wrong.any(), (
            wrong.nonzero()[:4].tolist(),
            got[wrong][:4],
            stock[wrong][:4],
            exact[wrong][:4],
        )


@pytest.mark.parametrize("name", OF_ONE)
def test_a_function_of_one_value(name):
    for dtype in FLOATS:
        assert_accurate(OF_ONE[name], hard_rows(0).to(dtype))


@pytest.mark.parametrize("name", OF_TWO)
def test_a_function_of_two_values(name):
    for dtype in FLOATS:
        x, y = hard_rows(0).repeat(2, 1), torch.cat([hard_rows(1), -hard_rows(2).flip(0)])
        assert_accurate(OF_TWO[name], x.to(dtype), y.to(dtype))


@pytest.mark.parametrize("name", ROUNDING_DECIDES)
def test_values_are_rounded_where_that_decides_the_result(name):
    for dtype in FLOATS:
        assert_accurate(
            ROUNDING_DECIDES[name], hard_rows(0).to(dtype), hard_rows(1).to(dtype), only_stock=True
        )


@pytest.mark.parametrize("name", OF_ROWS)
def test_a_function_of_rows(name):
    function, terms = OF_ROWS[name]
    for dtype in FLOATS:
        assert_accurate(function, hard_rows(0).to(dtype), terms=terms)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "norm", "layer_norm", "rms_norm"])
def test_the_error_does_not_grow_with_the_row(name):
    function, terms = OF_ROWS[name]
    assert_accurate(function, torch.full([1, 3_000_001], 0.7), terms=terms)


def test_the_built_in_norm_of_a_long_row(tier):
    x = torch.full([3_000_001], 0.7)
    assert (ferrule.ops.rms_norm(x, torch.ones_like(x), 0) - 1).abs().max() < 2e-6


@pytest.mark.filterwarnings("ignore:.*degrees of freedom", "ignore:Ferrule")
@pytest.mark.parametrize("correction", [WIDTH, WIDTH + 2, -1])
def test_a_variance_with_an_odd_correction(correction):
    fast = ferrule.accelerate(Function(lambda x: x.var(-1, correction=correction)).eval())
    for x in (torch.randn(3, WIDTH), torch.randn(3, WIDTH) * 1e-30, torch.ones(3, WIDTH)):
        torch.testing.assert_close(fast(x), x.var(-1, correction=correction), equal_nan=True)


def test_a_float64_operand_keeps_its_precision():
    fast = ferrule.accelerate(Function(lambda x, y: (x * 1).sub_(y)).eval())
    fast(torch.randn(9), torch.randn(9).double())
    y = torch.randn(9).double() / 3
    assert torch.equal(fast(y.float(), y), y.float().sub_(y))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_product_is_not_rounded_before_its_bias_or_scale(dtype, rows):
    x, weight = (torch.randint(1, 9, (count, 64)).to(dtype) for count in (1, 20))
    x, bias = x.repeat(rows, 1), -(x @ weight.T)[0]
    assert_accurate(functional.linear, x * 9, weight, bias * 9)
    assert_accurate(lambda x, w, b: torch.addmm(b, x, w.T, alpha=2**-20, beta=0), x * 64, weight * 64, bias)


@pytest.mark.parametrize("name", ["log", "log1p", "expm1", "sin", "cos", "floor", "pow"])
def test_an_elementary_function_is_nearly_always_correctly_rounded(name, tier):
    bits = torch.randint(-(2**31), 2**31, (2, 100_000)).int().view(torch.float32)
    inputs = torch.cat([bits, torch.randn(2, 100_000) * 10, (torch.randn(2, 9_999) * 9).round()], 1)
    inputs = [*inputs[: 1 + (name == "pow")]]
    got, wanted = torch.empty_like(inputs[0]), getattr(torch, name)(*(x.double() for x in inputs)).float()
    ferrule.ops.evaluate_(got, inputs, f"{name}({', '.join(f'x{i}' for i in range(len(inputs)))})")
    assert torch.equal(got.isnan(), wanted.isnan())
    ulps = (got.view(torch.int32).long() - wanted.view(torch.int32))[~wanted.isnan()].abs()
    is_ours = inputs[0][~wanted.isnan()].abs() < 2**28  # libm has the sines of larger angles
    assert ulps.max() <= 1 and ulps[is_ours].float().mean() < 1e-3


def test_every_rule_has_a_case():
    reached = set()

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reached.add(RULES.get(func))
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, WIDTH)
    with Recorder():
        for function in (*OF_ONE.values(), *(function for function, _ in OF_ROWS.values())):
            function(x)
        for function in OF_TWO.values():
            function(x, x)
        for function in CASES.values():
            function(x.long(), x.long())
    # These give no values of their own, or leave the call to PyTorch.
    reached |= {RULES[f] for f in (torch.empty, torch.empty_like, torch.Tensor.new_empty, torch.round)}
    homes = {module.__name__ for module in (formula_rules, index_rules, reduction_rules)}
    missed = {
        rule: function.__name__
        for function, rule in RULES.items()
        if rule not in reached and getattr(getattr(rule, "func", rule), "__module__", None) in homes
    }
    assert not [*missed.values()]


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.int8, "rotated_int4_v1"], ids=str)
def test_a_projection_of_a_long_row(kind, tier, threads):
    """It is summed in segments, which must not depend on the batch."""
    width, ops = 65_537, ferrule.ops
    x = torch.cat([torch.full([1, width], 0.7), torch.randn(12, width)])
    weight = torch.cat([torch.full([1, width], 0.3), torch.randn(16, width)])
    if isinstance(kind, str):
        packed = ops.quantize_weight(weight, kind)
        project = functools.partial(ops.quantized_linear, weight=packed, out_features=17, format=kind)
    else:
        packed = ops.pack_weight(weight, kind)
        project = functools.partial(ops.linear, weight=packed, out_features=17)
    got, exact = project(x), x.double() @ weight.double().T
    assert (got - exact)[1:].norm() < (0.15 if isinstance(kind, str) else 0.01) * exact[1:].norm()
    assert kind != torch.float32 or abs(got[0, 0] / exact[0, 0] - 1) < 5e-5
    threads(3)
    assert all(torch.equal(project(x[:count]), got[:count]) for count in (1, 5))


def test_attention_to_a_long_constant_context(tier):
    rows = torch.full([1, 300_000, 1, 16], 0.7)
    assert (ferrule.ops.attention(rows[:, :1], rows, rows, 299_999) / 0.7 - 1).abs().max() < 2e-4


def test_a_product_with_no_weight_hides_its_nans():
    fast = ferrule.accelerate(Function(lambda b, x: torch.addmm(b, x, x, alpha=0)))
    for value in (1.0, 1.0, torch.nan):
        assert torch.equal(fast(torch.ones(2), torch.full((2, 2), value)), torch.ones(2, 2))
