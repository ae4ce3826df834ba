import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import ops
from support import compiled, raises

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
LAYOUTS = [torch.contiguous_format, torch.channels_last]
EXAMPLE = torch.tensor([[[1.0, 5, 2], [5, 0, 3], [4, 8, 9]]])


def pool(x, kernel, stride, padding, dilation, ceil_mode=False):
    """Values, offsets and indices."""
    kernel, *rest = ((n, n) if isinstance(n, int) else n for n in (kernel, stride, padding, dilation))
    values, offsets = ops.max_pool2d_with_offsets(x, kernel, *rest, ceil_mode)
    return values, offsets, ops.max_pool2d_offsets_to_indices(offsets, kernel, x.shape[-2:], *rest)


def awkward(shape, dtype):
    """Ties, both zeros, infinities and NaN."""
    choices = torch.tensor([0.0, -0.0, -1, 1, 2, math.nan, math.inf, -math.inf], dtype=dtype)
    weights = torch.rand(len(choices)) ** 4
    return choices[torch.multinomial(weights, math.prod(shape), replacement=True)].view(shape)


def assert_like_aten(x, *window):
    values, _, indices = pool(x, *window)
    wanted, wanted_indices = F.max_pool2d(x.double().contiguous(), *window, return_indices=True)
    torch.testing.assert_close(values, wanted.to(x.dtype), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values[wanted == 0].signbit(), wanted[wanted == 0].signbit())
    assert torch.equal(indices, wanted_indices)


def test_examples(tier):
    assert [t[0].tolist() for t in pool(EXAMPLE, 2, 2, 1, 1)] == [
        [[1, 5], [5, 9]],
        [[3, 2], [1, 3]],
        [[0, 1], [3, 8]],
    ]
    assert [t.item() for t in pool(EXAMPLE, 2, 1, 0, 2)] == [9, 3, 8]


@st.composite
def axes(draw):
    """Size, kernel, stride, padding and dilation, such that every window meets the input."""
    kernel, dilation = draw(st.integers(1, 5)), draw(st.integers(1, 3))
    size = (kernel - 1) * dilation + draw(st.sampled_from([1, 2, 3, 9, 20, 41, 70]))
    return size, kernel, draw(st.integers(1, 4)), draw(st.integers(0, kernel // 2)), dilation


@settings(max_examples=200)
@given(axes(), axes(), st.sampled_from([1, 3, 8, 19, 50]), st.sampled_from(FLOATS), st.booleans(), st.data())
def test_any_window_and_layout_equals_aten(down, across, channels, dtype, ceil_mode, data):
    size, *window = zip(down, across, strict=True)
    x = awkward((2, channels, *size), dtype)
    x = torch.empty_permuted(
        x.shape, data.draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (3, 0, 2, 1)])), dtype=dtype
    ).copy_(x)
    assert_like_aten(data.draw(st.sampled_from([x, x[0], x[:, ::2]])), *window, ceil_mode)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [(3, 2, 1, 1), ((8, 16), (1, 3), (4, 8), 1), (1, 2**31 - 1, 0, 2**31 - 1)])
def test_large_inputs_on_many_threads(tier, threads, layout, window):
    threads(3)
    x = torch.randn(1, 5, 150, 131).contiguous(memory_format=layout)
    assert_like_aten(x, *window)
    assert all(t.is_contiguous(memory_format=layout) for t in pool(x, *window))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_window_that_misses_the_input_has_no_index_and_no_gradient(tier, layout):
    x = torch.ones(1, 2, 2, 2).contiguous(memory_format=layout).requires_grad_()
    values, _, indices = pool(x, (1, 2), 1, (0, 1), (1, 3))
    assert (values == -math.inf).all() and (indices == -1).all()
    assert not torch.autograd.grad(values, x, torch.ones_like(values))[0].any()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_gradient_equals_atens_and_keeps_only_the_offsets(layout, dtype):
    x = torch.randn(2, 21, 17, 23).to(dtype).contiguous(memory_format=layout).requires_grad_()
    window, saved = ((3, 4), (2, 1), (1, 2), (2, 1), True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        values, _ = ops.max_pool2d_with_offsets(x, *window)
    assert saved == [torch.int8]
    grad = torch.randint(-200, 200, values.shape).to(dtype)
    (got,) = torch.autograd.grad(values, x, grad)
    assert torch.equal(got, torch.autograd.grad(F.max_pool2d(x.double(), *window), x, grad.double())[0])
    assert got.is_contiguous(memory_format=layout)


def test_second_derivative():
    x = torch.randn(2, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: pool(x, 3, 2, 1, 1)[0], x)


@pytest.mark.parametrize(
    ("window", "words"),
    [
        ((3, 1, 2, 1), "0 <= padding <= kernel_size // 2"),
        ((0, 1, 0, 1), "kernel_size > 0"),
        ((2, 0, 0, 1), "0 < stride"),
        ((2, 1, 0, 0), "0 < dilation"),
        ((12, 1, 0, 1), "prod(kernel_size) <= 128"),
        ((3, 1, 0, 6), "Out > 0"),
        (((2, 2, 2), 1, 0, 1), "kernel_size"),
    ],
)
def test_refused_windows(window, words):
    with raises(words):
        pool(torch.ones(1, 12, 12), *window)


@pytest.mark.parametrize(
    ("offset", "size", "words"), [(4, 4, "element = 5"), (-1, 4, "offsets = -1"), (0, 9, "OutH")]
)
def test_offsets_are_checked(offset, size, words):
    offsets = torch.tensor([0, 1, 2, 3, 0, offset, 0, 0], dtype=torch.int8).view(2, 2, 2)
    window = (2, 2), (size, size), (2, 2), (0, 0), (1, 1)
    with raises(words):
        ops.max_pool2d_offsets_to_indices(offsets, *window)
    with raises(words):
        ops.max_pool2d_backward(torch.ones(2, 2, 2), offsets, *window)


def test_opcheck():
    x = torch.randn(2, 3, 9, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    native, kernel, rest = torch.ops.ferrule, (3, 2), ((2, 2), (1, 0), (1, 2))
    torch.library.opcheck(native.max_pool2d_with_offsets.default, (x, kernel, *rest, True))
    values, offsets, _ = pool(x.detach(), kernel, *rest)
    torch.library.opcheck(native.max_pool2d_offsets_to_indices.default, (offsets, kernel, (9, 8), *rest))
    torch.library.opcheck(native.max_pool2d_backward.default, (values, offsets, kernel, (9, 8), *rest))


def test_compiled_with_changing_sizes():
    def function(x):
        return pool(x, 3, 2, 1, 1, True)

    traced = compiled(function)
    for shape in ((2, 3, 9, 12), (2, 3, 14, 7)):
        x = torch.randn(shape, requires_grad=True)
        got, wanted = ((*out, *torch.autograd.grad(out[0].sum(), x)) for out in (traced(x), function(x)))
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_integers(tier, dtype, layout):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, (2, 19, 9, 8), dtype=dtype).to(memory_format=layout)
    x[0, :, :4], x[1, 0, 0, :2] = limits.min, torch.tensor([limits.max - 1, limits.max])
    values, _, indices = pool(x, 3, 2, 1, 1)
    wanted = F.max_pool2d(x.long().contiguous(), 3, 2, 1, return_indices=True)
    assert values.dtype == dtype and torch.equal(values.long(), wanted[0]) and torch.equal(indices, wanted[1])
