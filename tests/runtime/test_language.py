"""Scalars, generators, lists that go item by item, optional and list results, subscripts, and borrowed contracts."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from support import cli, compiled, ferrulec, inline, raises

MANIFEST = """
types:
  T: [float32, float64]
ops:
  - func: affine(Tensor x, Scalar scale=2, Scalar? shift=None) -> Tensor
    tensors: {"x, return": "float32[...]"}
    require: [scale != 0]
    dispatch: {CPU: affine_cpu}
    backward: {x: grad * scale}
    reference: reference.py:affine
    out: true
  - func: echo(Scalar[] values, int index) -> Scalar
    dispatch: {CPU: echo_cpu}
    require: [0 <= index < len(values)]
  - func: dropout(Tensor x, float p, *, Generator? generator=None) -> (Tensor y, Tensor kept)
    tensors: {"x, y": "float32[...]", kept: "bool[...]"}
    require: [0 <= p < 1]
    dispatch: {CPU: dropout_cpu}
    backward: {x: grad_y * kept / (1 - p)}
    reference: reference.py:dropout
  - func: products(Tensor[] a, Tensor[] b, Tensor?[]? biases=None) -> Tensor[]
    tensors:
      a: each T[M, K]
      b: each T[K, N]
      biases: each T[N]
      return: each T[M, N]
    require: [K % 5 != 4]
    reference: reference.py:products
    backward: reference
  - func: pieces(Tensor x, SymInt count, bool with_total) -> (Tensor[] parts, Tensor? total)
    tensors:
      x: float32[N]
      parts: float32[N // count] times count
      total: float32[] zeroed if with_total
    require: [count > 0, N % count == 0]
    dispatch: {CPU: pieces_cpu}
    reference: reference.py:pieces
  - func: segment_sums(Tensor x, Tensor cu) -> Tensor
    tensors:
      x: float32[N]
      cu: int32[Bounds] strided
      return: float32[Bounds - 1] zeroed
    require:
      - Bounds > 0
      - cu[0] == 0 and cu[-1] == N
      - cu[:-1] <= cu[1:]
    dispatch: {CPU: segment_sums_cpu}
    reference: reference.py:segment_sums
    out: true
  - func: crop(Tensor images, Tensor rois) -> Tensor
    tensors:
      images: T[B]
      rois: T[R, 5]
      return: T[R]
    require:
      - 0 <= rois[..., 0] < B
      - rois[:, 1:3] <= rois[:, 3:]
    reference: reference.py:crop
  - func: scatter_max(Tensor src, Tensor index, SymInt? n=None) -> Tensor
    tensors:
      src: float32[N]
      index: int64[N]
      return: float32[Rows] zeroed
    let: {Rows: M if n is None else n}
    require: [0 <= index < 1000, n >= 0, index < n]
    prepare: count_rows
    dispatch: {CPU: scatter_max_cpu}
    ranges: {src: [0, 1]}
    reference: reference.py:scatter_max
  - func: halve(Tensor x, Tensor? w, int k=1) -> Tensor
    tensors:
      x: T[N, D] dense_last
      w: T[Half]
      return: T[N, Half]
    let: {Half: D // 2, Other: k + 1}
    require: [D % 2 == 0, k > 0]
    reference: reference.py:halve
    autocast: {w: float32}
  - func: halve_backward(Tensor grad, Tensor x, Tensor? w) -> (Tensor grad_x, Tensor? grad_w)
    borrows: halve
    reference: reference.py:halve_backward
  - func: repeated(Tensor x, Tensor y, int? n=None) -> Tensor
    tensors:
      x: T[M]
      y: T[Size|1]
      return: T[Size]
    let: {Size: M if n is None else n}
    reference: reference.py:repeated
"""
SOURCE = """
#include <ferrule/random.h>
fr_status affine_cpu(fr_context *ctx, const NS_affine_args *a) {
    for (int64_t i = 0; i < fr_numel(&a->x); i++)
        ((float *)a->out.data)[i] = ((float *)a->x.data)[i] * (float)a->scale.real + (float)a->shift.real;
    return FR_OK;
}
fr_status echo_cpu(fr_context *ctx, const NS_echo_args *a) {
    fr_result(ctx, 0)->scalar = a->values.data[a->index].scalar;
    return FR_OK;
}
static fr_status drop(const fr_work *work) {
    const NS_dropout_args *a = work->args;
    for (int64_t i = work->begin; i < work->end; i++) {
        const bool kept = ((bool *)a->kept.data)[i] = fr_uniform(a->generator, i) >= (float)a->p;
        ((float *)a->y.data)[i] = ((float *)a->x.data)[i] * kept / (float)(1 - a->p);
    }
    return FR_OK;
}
fr_status dropout_cpu(fr_context *ctx, const NS_dropout_args *a) { return fr_parallel(ctx, a, fr_numel(&a->x), 100, 0, drop); }
fr_status pieces_cpu(fr_context *ctx, const NS_pieces_args *a) {
    for (int64_t i = 0; i < a->N; i++) FR_AT(float, &a->parts.data[i % a->count], i / a->count) = FR_AT(float, &a->x, i);
    double sum = 0;
    for (int64_t i = 0; i < a->N; i++) sum += FR_AT(float, &a->x, i);
    if (fr_present(&a->total)) *(float *)a->total.data += (float)sum;
    return FR_OK;
}
fr_status segment_sums_cpu(fr_context *ctx, const NS_segment_sums_args *a) {
    for (int64_t s = 0; s + 1 < a->Bounds; s++)
        for (int64_t i = FR_AT(int32_t, &a->cu, s); i < FR_AT(int32_t, &a->cu, s + 1); i++) FR_AT(float, &a->out, s) += FR_AT(float, &a->x, i);
    return FR_OK;
}
fr_status count_rows(fr_context *ctx, NS_scatter_max_args *a) {
    for (int64_t i = 0; i < a->N; i++) a->M = fr_max(a->M, FR_AT(int64_t, &a->index, i) + 1);
    return FR_OK;
}
fr_status scatter_max_cpu(fr_context *ctx, const NS_scatter_max_args *a) {
    for (int64_t i = 0; i < a->N; i++) {
        float *to = &FR_AT(float, &a->out, FR_AT(int64_t, &a->index, i));
        if (FR_AT(float, &a->src, i) > *to) *to = FR_AT(float, &a->src, i);
    }
    return FR_OK;
}
"""
REFERENCES = """
def affine(x, scale=2, shift=None): return x * scale + (shift or 0)
def dropout(x, p, *, generator=None):
    kept = ferrule.uniform(x.shape, generator) >= p
    return x * kept / (1 - p), kept
def products(a, b, biases=None): return [x @ y + (0 if z is None else z) for x, y, z in zip(a, b, biases or [None] * len(a))]
def pieces(x, count, with_total): return [x[i::count] for i in range(count)], x.sum() if with_total else None
def segment_sums(x, cu): return x.new_zeros(len(cu) - 1).index_add(0, torch.arange(len(cu) - 1).repeat_interleave(cu.diff()), x)
def crop(images, rois): return images[rois[:, 0].long()]
def scatter_max(src, index, n=None):
    return src.new_zeros(max(index.tolist(), default=-1) + 1 if n is None else n).scatter_reduce(0, index, src, "amax")
def halve(x, w, k=1): return x[:, ::2] * (1 if w is None else w)
def halve_backward(grad, x, w): return torch.stack([grad * (1 if w is None else w), 0 * grad], 2).flatten(1), (grad * x[:, ::2]).sum(0)
def repeated(x, y, n=None): return y.expand(len(x) if n is None else n).clone()
"""


@pytest.fixture(scope="module")
def ops():
    return inline(MANIFEST, SOURCE, REFERENCES)


@pytest.mark.slow
def test_check_draws_inputs_for_every_form(ops):
    out = cli("check", ops._fr_library.folder, "--cases=18", check=False).stdout
    assert out.endswith("11 passed, 0 failed\n") and "refused" not in out, out


def test_scalars_keep_their_kind_and_value(ops):
    values = [True, -(2**63), 2**62 + 1, 0.1, 1 - 2j]
    got = [ops.echo(values, i) for i in range(5)]
    assert got == values and [*map(type, got)] == [*map(type, values)]
    x = torch.randn(3, requires_grad=True)
    for function in (ops.affine, compiled(ops.affine)):
        assert torch.equal(function(x), 2 * x) and torch.equal(function(x, 4, 0.5), 4 * x + 0.5)
        assert torch.autograd.grad(function(x, 0.25).sum(), x)[0].tolist() == [0.25] * 3
    assert torch.equal(ops.affine(x.detach(), 3, out=torch.empty(0)), 3 * x)
    with raises("affine: scale != 0 fails (scale = 0)"):
        ops.affine(x, 0)


def test_a_generator_is_advanced_and_can_be_seeded(ops, threads):
    x, generator = torch.ones(100_000), torch.Generator()
    masks = []
    for count in (1, 3):
        torch.set_num_threads(count), generator.manual_seed(5), torch.manual_seed(5)
        masks += [
            ops.dropout(x, 0.3, generator=generator)[1],
            ops.dropout(x, 0.3, generator=generator)[1],
            ops.dropout(x, 0.3)[1],
        ]
    first, second, default, *again = masks
    assert torch.equal(first, default) and all(map(torch.equal, masks, again))
    assert abs(first.float().mean() - 0.7) < 0.01 and abs((first & second).float().mean() - 0.49) < 0.01
    a, b = compiled(lambda x: (ops.dropout(x, 0.5)[1], ops.dropout(x, 0.5)[1]))(x)
    assert not torch.equal(a, b)


def test_philox_gives_its_published_answer(monkeypatch):
    """Random123's known answer for a counter and key of zeros."""
    monkeypatch.setattr(ferrule._torch.random, "draw", lambda *args: [0, 0])
    assert (ferrule.uniform([4]) * 2**24).tolist() == [
        word >> 8 for word in (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ]


def test_lists_match_item_by_item(ops):
    a, b = [torch.randn(2, 3), torch.randn(5, 1, requires_grad=True)], [torch.randn(3, 7), torch.randn(1, 2)]
    for function in (ops.products, compiled(ops.products, "aot_eager")):
        got = function(a, b, [None, torch.ones(2)])
        torch.testing.assert_close(got, [a[0] @ b[0], a[1] @ b[1] + 1])
        torch.testing.assert_close(torch.autograd.grad(got[1].sum(), a[1])[0], b[1].sum().expand(5, 1))
    assert ops.products([], []) == []
    for arguments, words in [
        ((a, b[:1]), "len(b) == len(a) fails"),
        ((a, b[::-1]), "b[0] must have size 3 in dimension 0 (K)"),
        ((a, b, [torch.ones(7)] * 2), "biases[1] must have size 2 in dimension 0 (N)"),
        (([a[0], torch.ones(1, 4)], [b[0], torch.ones(4, 1)]), "K % 5 != 4 fails (K = 4)"),
    ]:
        with raises(words):
            ops.products(*arguments)


def test_optional_and_list_results(ops):
    x = torch.arange(6.0)
    for function in (ops.pieces, compiled(ops.pieces, "aot_eager")):
        (even, odd), total = function(x, 2, True)
        assert (even.tolist(), odd.tolist(), total.item()) == ([0, 2, 4], [1, 3, 5], 15) and function(
            x, 3, False
        )[1] is None
    assert len(ops.pieces(torch.ones(40), 40, False)[0]) == 40
    with raises("parts must have from 0 to 1048576 tensors"):
        ops.pieces(x[:0], 1 << 40, False)


def test_clauses_on_parts_of_a_tensor(ops):
    x, bounds = torch.arange(5.0), functools.partial(torch.tensor, dtype=torch.int32)
    assert ops.segment_sums(x, bounds([0, 9, 2, 9, 2, 9, 5])[::2], out=torch.ones(6)[::2]).tolist() == [
        1,
        0,
        9,
    ]
    for cu, words in [
        ([0, 4], "cu[-1] = 4, N = 5"),
        ([0, 3, 2, 5], "cu[:-1] <= cu[1:] fails (cu[:-1] = 3, cu[1:] = 2, element = 1)"),
    ]:
        with raises(words):
            ops.segment_sums(x, bounds(cu))
    assert ops.crop(x, torch.tensor([[4, -9, -9, 9, 9.0]])).tolist() == [4]
    for first in (5, torch.nan, -0.5):
        with raises("0 <= rois[..., 0] < B fails"):
            ops.crop(x, torch.tensor([[0, 0, 0, 0, 0], [first, 0, 0, 0, 0.0]]))


SUBSCRIPTS = {"t[i]": "0", "t[..., i]": "1", "t[i:j, ...]": "2", "t[:, i, j:]": "3", "t[i, ..., j]": "4"}


@functools.cache
def subscripted():
    entries = (
        f"  - func: f{name}(Tensor t, int i, int j) -> Tensor\n    tensors: {{t: 'int64[*_] strided', return: 'int64[]'}}\n"
        f"    require: ['{text} == 0']\n    reference: reference.py:zero\n"
        for text, name in SUBSCRIPTS.items()
    )
    return inline("ops:\n" + "".join(entries), "", "def zero(t, i, j): return t.new_zeros(())")


@settings(max_examples=300)
@given(
    st.sampled_from(list(SUBSCRIPTS)),
    st.lists(st.integers(0, 3), max_size=4),
    st.integers(-4, 4),
    st.integers(-4, 4),
    st.integers(0, 99),
)
def test_a_subscript_picks_what_pytorchs_does(text, shape, i, j, where):
    t = torch.zeros(shape[::-1], dtype=torch.int64)
    t.view(-1)[where % max(t.numel(), 1) :][:1] = 1
    t = t.permute(list(range(len(shape)))[::-1])
    try:
        refusal = "fails" * bool(eval(text).any())
    except IndexError:
        refusal = "for int64"
    call = functools.partial(getattr(subscripted(), f"f{SUBSCRIPTS[text]}"), t, i, j)
    if refusal:
        with raises(refusal):
            call()
    else:
        assert call() == 0


def test_a_size_that_is_given_or_else_found(ops):
    src, index = torch.tensor([1.0, 3, 2]), torch.tensor([2, 0, 2])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for function in (ops.scatter_max, compiled(ops.scatter_max, "aot_eager")):
            assert function(src, index).tolist() == [3, 0, 2] and function(src, index, 4).tolist() == [
                3,
                0,
                2,
                0,
            ]
    assert ops.scatter_max(src.to("meta"), index.to("meta"), 7).shape == (7,)
    assert len(ops.repeated(src, src[:1])) == 3 and len(ops.repeated(src, src[:2], 2)) == 2


def test_a_backward_has_its_forwards_contract(ops):
    x, w = torch.randn(3, 4, dtype=torch.float64), torch.randn(2, dtype=torch.float64)
    assert [t.shape for t in ops.halve_backward(x[:, :2], x, w)] == [(3, 4), (2,)] and ops.halve_backward(
        x[:, :2], x, None
    )[1] is None
    for arguments, words in [
        ((x, x, w), "grad must have size 2 in dimension 1 (Half)"),
        ((x[:, :1], x[:, :3], None), "D % 2 == 0 fails"),
        ((x[:, :2].half(), x.half(), None), "must have dtype float32 or float64"),
    ]:
        with raises(words):
            ops.halve_backward(*arguments)


def test_autocast_for_one_argument(ops):
    x = torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.halve(x, torch.ones(2, dtype=torch.bfloat16)).dtype == torch.float32
        with raises("x must have dtype float32 or float64"):
            ops.halve(x.bfloat16(), None)


@pytest.mark.parametrize(
    ("schema", "keys", "words"),
    [
        ("(Tensor x) -> Tensor", "tensors: {x: 'each float32[N]'}", "`each` is for a list"),
        (
            "(Tensor?[] x) -> Tensor",
            "tensors: {x: 'each float32[N]'}",
            "must be a `Tensor[]`, with nothing optional",
        ),
        (
            "(Tensor[] x) -> Tensor",
            "tensors: {x: 'each float32[N]', return: 'float32[N]'}",
            "`N` belongs to one item",
        ),
        (
            "(Tensor[] x) -> Tensor",
            "tensors: {x: 'each float32[N]'}, let: {M: N + 1}",
            "`N` belongs to one item",
        ),
        (
            "(Tensor[] x, Tensor?[] y) -> ()",
            "tensors: {x: 'each any[N]', y: 'each any[M]'}",
            "cannot be the first to bind `M`",
        ),
        ("(Tensor x) -> Tensor[]", "tensors: {return: 'float32[2]'}", "needs either `each`"),
        (
            "(Tensor x) -> Tensor[]",
            "tensors: {return: 'each float32[2]'}",
            "needs an argument that has it too",
        ),
        ("(bool b) -> Tensor", "tensors: {return: 'float32[2] if b'}", "`if` is for a `Tensor?` result"),
        (
            "(bool b) -> Tensor?",
            "tensors: {return: 'float32[2] if b'}, out: true",
            "`out` needs every result",
        ),
        ("(Tensor x) -> ()", "tensors: {x: 'float32[2] zeroed'}", "are for results"),
        (
            "(Tensor x) -> Tensor",
            "tensors: {return: 'float32[x[0]]'}",
            "only `require` can read the elements",
        ),
        ("(Tensor x) -> ()", "require: ['x[x[0]] > 0']", "only `require` can read the elements"),
        ("(Tensor x) -> ()", "require: ['x[..., 0, ...] > 0']", "`...` can stand only once"),
        ("(int[] s) -> ()", "require: ['s[0, 1] > 0']", "a list takes one index or slice"),
        ("(Generator[] g) -> ()", "doc: x", "cannot carry `Generator[]`"),
        ("(Tensor x) -> Tensor", "borrows: g", "no earlier entry declares `g`"),
        ("(Tensor(a!) x) -> ()", "autocast: {x: lower}", "write to a copy of `x`"),
        ("(Tensor x) -> Tensor", "autocast: {y: lower}", "`y` is not a tensor argument"),
        ("(Tensor x) -> Tensor", "jvp: grad", "the formula names `grad`"),
        ("(Tensor x) -> Tensor", "jvp: {x: tangent_x}", "`x` is not an output"),
        ("(Tensor x) -> Tensor", "special_values: [nans]", "did you mean `nan`?"),
    ],
)
def test_misuse_is_named(tmp_path, schema, keys, words):
    (tmp_path / "ops.yaml").write_text(f"namespace: n\nops:\n  - {{func: 'f{schema}', {keys}}}\n")
    done = ferrulec(tmp_path / "ops.yaml", "--check", check=False)
    assert done.returncode == 1 and words in done.stderr, done.stderr
