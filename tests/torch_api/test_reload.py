import subprocess

import torch

import ferrule
from support import compiled, raises


def test_an_edited_kernel_replaces_the_old_one_everywhere(project):
    old = project.load()
    held, traced, x = (
        getattr(torch.ops, project.namespace).scale.default,
        compiled(lambda t: old.scale(t), "aot_eager"),
        torch.ones(1),
    )
    assert traced(x).item() == 2
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    assert [f(x).item() for f in (project.load().scale, old.scale, held, traced)] == [3] * 4
    project.edit("kernel.c", "FACTOR 3", "FACTOR 2")
    assert project.load() is old and held(x).item() == 2


def test_a_changed_backward_or_contract_resets_dynamo(project):
    library, x = project.load(), torch.ones(2, requires_grad=True)
    traced = compiled(lambda t: library.scale(t), "aot_eager")
    assert torch.autograd.grad(traced(x).sum(), x)[0].tolist() == [2, 2]
    project.edit("ops.yaml", "grad * 2", "grad * 5")
    project.load()
    assert torch.autograd.grad(traced(x).sum(), x)[0].tolist() == [5, 5]
    assert traced(x.detach()).shape == (2,)
    project.edit("ops.yaml", "x, return: float32[N]", "x: float32[N]\n      return: float32[N, 1]")
    project.load()
    assert traced(x.detach()).shape == (2, 1)


def test_a_changed_schema_is_refused_whole(project):
    library = project.load()
    project.edit("ops.yaml", "ops:\n", "ops:\n  - func: added() -> ()\n")
    project.edit("ops.yaml", "Tensor x)", "Tensor x, int more=0)")
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    with raises("Restart Python"):
        project.load()
    assert library.scale(torch.ones(1)).item() == 2 and not hasattr(
        getattr(torch.ops, project.namespace), "added"
    )


def test_a_kernel_can_give_way_to_the_reference_and_back(project):
    project.write("reference.py", "def scale(x):\n    return x * 7\n")
    assert project.factor() == 2
    project.edit("ops.yaml", "CPU:", "PrivateUse1:")
    assert project.factor() == 7
    project.edit("ops.yaml", "PrivateUse1:", "CPU:")
    assert project.factor() == 2


def test_a_namespace_can_be_shared_but_an_operator_cannot(project):
    theirs = torch.library.Library(project.namespace, "DEF")
    theirs.define("taken(Tensor x) -> Tensor")
    assert project.factor() == 2
    with raises(f"{project.namespace}::taken is already defined by something other than Ferrule"):
        ferrule.load(project.write("other.yaml", "namespace: NS\nops:\n  - func: taken(int n) -> ()\n"))
    ferrule.load(project.write("more.yaml", "namespace: NS\nops:\n  - func: scale.none() -> ()\n"))
    assert sorted(getattr(torch.ops, project.namespace).scale.overloads()) == ["default", "none"]


def test_a_loaded_operator_never_builds_inside_a_trace(project, monkeypatch):
    library = project.load()
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    monkeypatch.setattr(subprocess, "Popen", None)
    assert compiled(lambda t: library.scale(t), "aot_eager")(torch.ones(2)).tolist() == [2, 2]
