"""What a gradient's formula may do to its inputs, and the calls that need none."""

import pytest
import torch

import ferrule
from support import compiled, raises

WRITING = {
    "keyword": "torch.nn.functional.hardtanh(grad, inplace=True)",
    "operator": "(overwrite(grad), grad)[1]",
    "view": "grad[:].clamp_(max=1)",
    "out": "torch.clamp(grad, max=1, out=grad)",
    "saved": "x.fill_(1) + 0 * grad",
}
ENTRIES = """\
  - func: overwrite(Tensor(a!) x) -> ()
    reference: reference.py:overwrite
ops:"""


@pytest.mark.parametrize("size", [3, 1 << 18], ids=["small", "large"])
@pytest.mark.parametrize("formula", WRITING.values(), ids=WRITING)
def test_a_formula_that_writes_harms_no_other_branch(project, formula, size):
    project.edit("ops.yaml", "{x: grad * 2}", f'{{x: "{formula}"}}')
    project.edit("ops.yaml", "ops:\n", "ops:\n" + ENTRIES.removesuffix("ops:"))
    project.edit("reference.py", "def", "def overwrite(x):\n    x.fill_(1)\ndef")
    x, other = torch.full((2, size), 7.0).unbind()
    x, other, grad = x.clone().requires_grad_(), other.clone().requires_grad_(), torch.full((size,), 5.0)
    for _ in range(2):
        found = torch.autograd.grad(other.clone() + project.load().scale(x), [x, other], grad)
        assert [t.unique().tolist() for t in (*found, grad, x)] == [[1], [5], [5], [7]]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_built_in_that_writes_a_compiled_functions_input(backend):
    cos, sin = torch.randn(2, 1, 3, 1, 8)

    def gradient(rotate):
        leaf = torch.ones(2, 3, 2, 8, requires_grad=True)
        x = leaf.clone()
        rotate(x)
        return torch.autograd.grad(x, leaf, torch.arange(96.0).view(x.shape))

    def rotate(x):
        ferrule.ops.partial_rotary_mul_(x, cos, sin, partial_slice=[0, 8])

    torch.testing.assert_close(gradient(compiled(rotate, backend)), gradient(rotate))


@pytest.mark.parametrize("described", [True, False])
def test_integer_results_need_no_formula(project, described):
    contract = '    tensors: {x: "float32[N]", return: "int64[N]"}\n' * described
    entry = f"  - func: order(Tensor x) -> Tensor\n{contract}    reference: reference.py:order\n"
    project.edit("ops.yaml", "    backward: {x: grad * 2}\n", "")
    project.edit("ops.yaml", "ops:\n", f"ops:\n{entry}")
    project.edit("reference.py", "def", "def order(x):\n    return x.argsort()\ndef")
    library, x = project.load(), torch.tensor([3.0, 1, 2], requires_grad=True)
    assert library.order(x).tolist() == [1, 2, 0]
    assert not described or compiled(lambda t: library.order(t), "aot_eager")(x).tolist() == [1, 2, 0]
    with raises("scale: x requires grad, but the operator has no backward formula"):
        library.scale(x)
