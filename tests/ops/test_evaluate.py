"""Formulas against float64 PyTorch."""

import pytest
import torch
from torch.nn import functional

from ferrule import ops
from support import raises

SPECIAL = torch.tensor(
    [
        0.0,
        -0.0,
        1,
        -1,
        1e-30,
        -1e-30,
        1e-6,
        88,
        -88,
        200,
        -200,
        1e9,
        1e30,
        -1e30,
        torch.inf,
        -torch.inf,
        torch.nan,
    ]
)
UNARY = {
    name: getattr(torch, name)
    for name in [
        "abs",
        "sqrt",
        "rsqrt",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sin",
        "cos",
        "tanh",
        "erf",
        "floor",
        "sigmoid",
        "relu",
    ]
}
UNARY |= {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
BINARY = {name: getattr(torch, name) for name in ("pow", "maximum", "minimum", "gt", "ge", "eq")}


def evaluate(formula, *inputs):
    out = torch.empty(torch.broadcast_shapes(*(x.shape for x in inputs)))
    ops.evaluate_(out, list(inputs), formula)
    return out


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_value(name, tier):
    x = torch.cat(
        [SPECIAL, torch.linspace(-12, 12, 2001), torch.randn(1000) * 3000, torch.randn(1000) / 1000]
    )
    torch.testing.assert_close(
        evaluate(f"{name}(x0)", x), UNARY[name](x.double()).float(), rtol=2e-6, atol=5e-7, equal_nan=True
    )


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_values(name, tier):
    a, b = (
        torch.cat([SPECIAL, torch.randn(30)])[:, None],
        torch.cat([SPECIAL, torch.randn(30), torch.tensor([2, 3, -3])]),
    )
    wanted = BINARY[name](a.double(), b.double()).float()
    torch.testing.assert_close(
        evaluate(f"{name}(x0, x1)", a, b), wanted, rtol=2e-6, atol=1e-37, equal_nan=True
    )


@pytest.mark.parametrize("width", [2, 6, 16, 34, 1000, 70002])
def test_functions_along_rows(width, tier):
    x = torch.randn(2, 3, 2 * width)[..., ::2].transpose(0, 1)
    x[0, 0, 1], exact = torch.nan, x.double()
    exact[0, 0, 1] = torch.nan
    first, second = exact.chunk(2, -1)
    for formula, wanted in {
        "x0 - mean(x0)": exact - exact.mean(-1, keepdim=True),
        "x0 * amax(x0) / sum(x0 * x0)": exact
        * exact.amax(-1, keepdim=True)
        / exact.square().sum(-1, keepdim=True),
        "rotate_half(x0 * 2)": torch.cat([-second, first], -1) * 2,
        "rotate_pairs(x0)": torch.stack([-exact[..., 1::2], exact[..., ::2]], -1).flatten(-2),
    }.items():
        torch.testing.assert_close(evaluate(formula, x), wanted.float(), equal_nan=True)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("x1", "an input that was given"),
        ("t0", "a name that was defined"),
        ("system(x0)", "a known function"),
        ("pow(x0)", "another operand"),
        ("x0 x0", "an operator or its end"),
        ("", "at character"),
        ("(" * 100 + "x0" + ")" * 100, "nesting of at most 64"),
        (" + ".join(f"{n} * x0" for n in range(100)), "at most 128 terms"),
        ("rotate_half(x0)", "an even width, got 3"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_formula_is_refused_before_anything_is_written(formula, words):
    out = torch.zeros(3)
    with raises(words):
        ops.evaluate_(out, [torch.ones(3)], formula)
    assert not out.any()
