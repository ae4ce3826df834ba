"""`sum(lens) == N` and `M + 1` in contracts, and the messages of what a contract cannot say."""

import pytest
import torch

import ferrule
from support import compiled, ferrulec, inline, raises

MANIFEST = """
ops:
  - func: starts(Tensor rows, Tensor offsets, Tensor? lens=None, int[] sizes=[]) -> Tensor
    tensors: {rows: "float32[N]", offsets: "int64[M + 1]", lens: "int64[M]", return: "int64[M + sum(sizes)]"}
    require:
      - sum(lens) == N
      - sum(offsets[1:]) >= offsets
    reference: reference.py:starts
  - func: middle(Tensor taps) -> Tensor
    tensors: {taps: "float32[2 * Half + 1]", return: "float32[Half]"}
    reference: reference.py:middle
"""
PYTHON = """
def starts(rows, offsets, lens=None, sizes=()): return offsets.new_zeros(len(offsets) - 1 + sum(sizes))
def middle(taps): return taps[: len(taps) // 2] + 0
"""


def test_sums_and_offsets():
    lib, rows, offsets = inline(MANIFEST, "", PYTHON), torch.ones(5), torch.tensor([0, 2, 5])
    for function in (lib.starts, compiled(lib.starts, "aot_eager")):
        assert function(rows, offsets, torch.tensor([2, 3]), [1, 3]).shape == (6,)
        assert function(rows, offsets[:1]).shape == (0,)
    assert lib.middle(rows).shape == lib.middle(rows.to("meta")).shape == (2,)
    for words, call in {
        "sum(lens) == N fails (sum(lens) = 4, N = 5)": lambda: lib.starts(
            rows, offsets, torch.tensor([2, 2])
        ),
        "sum(lens) overflows": lambda: lib.starts(rows, offsets, torch.tensor([2**63 - 1, 9])),
        "sum(offsets[1:]) >= offsets fails": lambda: lib.starts(rows, offsets.flip(0)),
        "a size of the form M + 1": lambda: lib.starts(rows, offsets[:0]),
        "lens must have": lambda: lib.starts(rows, offsets, offsets),
        "a size of the form 2 * Half + 1": lambda: lib.middle(rows[:4]),
    }.items():
        with raises(words):
            call()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            "tensors: {lens: 'int64[N]', return: 'int64[M]'}",
            "`M` is not bound; name it in an earlier argument's pattern",
        ),
        (
            "tensors: {lens: 'int64[N]', return: 'int64[max(lens)]'}",
            "for a size that depends on them, use `prepare`",
        ),
        ("tensors: {lens: 'int64[N]'}, require: ['max(lens) <= N']", "put `lens <= N` under `require`"),
        ("tensors: {lens: 'float32[N]'}, require: ['sum(lens) == N']", "`sum` takes integers"),
        ("dispatch: {XPU: k}", "torch.library.register_kernel"),
        ("dispatch: {CompositeImplicitAutograd: k}", "give it a `reference` and `backward: reference`"),
        (
            "tensors: {lens: 'int64[I]'}",
            "`I` is a macro in <complex.h>; to include that, choose another name",
        ),
    ],
)
def test_a_message_says_what_to_do(keys, words, tmp_path):
    (tmp_path / "ops.yaml").write_text(f"namespace: n\nops: [{{func: f(Tensor lens) -> Tensor, {keys}}}]")
    assert words in ferrulec(tmp_path / "ops.yaml", "--check", check=False).stderr


@pytest.mark.parametrize("order", [("<complex.h>", '"NS.h"'), ('"NS.h"', "<complex.h>")])
def test_a_dimension_named_i_beside_complex_h(order):
    manifest = "ops: [{func: f(Tensor x) -> (), tensors: {x: 'float32[I]'}, dispatch: {CPU: k}}]"
    source = "".join(f"#include {name}\n" for name in order)
    source += "fr_status k(fr_context *ctx, const NS_f_args *a) { return a->I ? FR_OK : FR_ERROR; }"
    with raises("<complex.h>", ferrule.BuildError) as caught:
        inline(manifest, {"kernels.c": source})
    assert "rename that in the manifest" in str(caught.value) or "choose another name" in str(caught.value)
