"""What others register for an operator holds for the module's function too."""

import pytest
import torch

import ferrule
from support import compiled

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")


def both(project):
    return project.load().scale, getattr(torch.ops, project.namespace).scale


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_kernel(project, reloaded):
    functions = both(project)
    torch.library.register_kernel(f"{project.namespace}::scale", "cpu", lambda x: x * 7)
    if reloaded:
        project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
        functions = both(project)
    assert [f(torch.ones(1)).item() for f in functions] == [7, 7]


def test_an_autocast_rule(project):
    functions = both(project)
    torch.library.register_autocast(f"{project.namespace}::scale", "cpu", torch.float32)
    with torch.autocast("cpu"):
        assert [f(torch.ones(1, dtype=torch.bfloat16)).dtype for f in functions] == [torch.float32] * 2


def test_a_kernel_that_python_never_hears_of(project):
    """As from a vendor's C++, for a kind of tensor that has no kernel of ours."""
    functions, library = both(project), torch.library.Library(project.namespace, "IMPL")
    library.m.impl("scale", "SparseCPU", lambda x: x.to_dense() * 7, False)
    assert [f(torch.ones(1).to_sparse()).item() for f in functions] == [7, 7]


def test_a_program_does_not_pass_a_kernel_by(project):
    pytest.importorskip("transformers")
    scale = project.load().scale

    class Model(torch.nn.Module):
        def forward(self, x):
            return scale(x + 1)

    model, x = ferrule.accelerate(Model().eval()), torch.zeros(1)
    with torch.no_grad():
        assert [model(x).item() for _ in range(3)] == [2] * 3
        torch.library.register_kernel(f"{project.namespace}::scale", "cpu", lambda x: x + 1)
        assert [model(x + n).item() for n in (0, 0, 5)] == [2, 2, 7]


def test_rules_for_tracers_and_transforms_keep_the_quick_route(project):
    scale, name = project.load().scale, f"{project.namespace}::scale"
    torch.library.register_vmap(name, lambda info, dims, x: (x, dims[0]))
    with torch.profiler.profile() as profile:
        scale(torch.ones(1))
    assert f"_ferrule_{name}" in {event.name for event in profile.events()}


@pytest.mark.slow
@pytest.mark.parametrize("key", ["out", "inline"])
def test_inductor_does_not_pass_a_kernel_by(project, key):
    project.edit("ops.yaml", "    backward:", f"    {key}: true\n    backward:")
    scale = project.load().scale
    torch.library.register_kernel(f"{project.namespace}::scale", "cpu", lambda x: x * 7)
    assert compiled(lambda x: scale(scale(x)))(torch.ones(2)).tolist() == [49, 49]
