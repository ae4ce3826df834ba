"""A compiled graph draws as often as the eager code, and backward sees the same numbers."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import compiled, inline, raises

MANIFEST = """
ops:
  - func: noise(Tensor x) -> Tensor
    tensors: {"x, return": "float32[N]"}
    out: true
    tags: [nondeterministic_seeded]
    reference: reference.py:noise
  - func: noise_(Tensor(a!) x) -> ()
    tags: [nondeterministic_seeded]
    reference: reference.py:noise_
"""
DRAWS = {
    "a result": lambda ops, x: ops.noise(x),
    "an out": lambda ops, x: ops.noise(x, out=x.clone()),
    "a write": lambda ops, x: (ops.noise_(y := x.clone()), y)[1],
}
BACKENDS = ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def ops():
    return inline(MANIFEST, "", "def noise(x): return torch.rand_like(x)\ndef noise_(x): x.uniform_()")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", DRAWS)
def test_two_draws_from_equal_tensors_are_not_merged(ops, name, backend):
    def function(x, weight):
        return [DRAWS[name](ops, x) * weight for _ in range(2)]

    x, weight, outcomes = torch.zeros(3), torch.ones(3, requires_grad=True), []
    for run in (compiled(function, backend), function):
        torch.manual_seed(0)
        first, second = run(x, weight)
        outcomes.append((first, second, torch.autograd.grad((first - second).sum(), weight)))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("name", ["a result", "a write"])
def test_a_compiled_checkpoint_cannot_draw_again(ops, name):
    def function(x, weight):
        return checkpoint(lambda: DRAWS[name](ops, x) * weight, use_reentrant=False)

    def beside(x, weight):
        return checkpoint(torch.sin, weight, use_reentrant=False) * DRAWS[name](ops, x)

    x, weight = torch.zeros(3), torch.ones(3, requires_grad=True)
    with raises("Call it outside the checkpoint"):
        compiled(function, BACKENDS[0])(x, weight)
    result = compiled(beside, BACKENDS[0])(x, weight)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), weight)[0], result / weight.tan())
