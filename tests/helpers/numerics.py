"""Comparisons for operators that compute in float32 and round once."""

import contextlib

import torch

from support import raises

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def assert_rounded_once(got, exact, magnitude, roundings):
    """Allows half a unit in got's last place, and `roundings` of the arithmetic on terms as large as `magnitude`."""
    assert got.shape == exact.shape
    own, arithmetic = torch.finfo(got.dtype), torch.finfo(torch.promote_types(got.dtype, torch.float32))
    half_unit = exact.abs().clamp(min=own.tiny).log2().floor().exp2() * own.eps / 2
    excess = (got.double() - exact).abs() - half_unit - magnitude * roundings * arithmetic.eps / 2
    assert (excess <= 0).all(), (
        f"{int((~(excess <= 0)).sum())} of {got.numel()} are off, by up to {excess.max()}"
    )


def same_bits(a, b):
    a, b = (t.detach().clone(memory_format=torch.contiguous_format) for t in (a, b))
    return (
        a.dtype == b.dtype
        and a.shape == b.shape
        and torch.equal(*(t.flatten().view(torch.uint8) for t in (a, b)))
    )


@contextlib.contextmanager
def untouched(*values):
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    before = [t.detach().clone() for t in tensors]
    yield
    assert all(map(same_bits, tensors, before))


def assert_refused(op, arguments, words, traced=True):
    """Nothing may be written. If `traced`, the fake kernel must say the same."""
    with untouched(*arguments.values()), raises(words):
        op(**arguments)
    if traced:
        with raises(words):
            op(**{name: v.to("meta") if isinstance(v, torch.Tensor) else v for name, v in arguments.items()})
