import importlib
import subprocess

import torch

import ferrule
from support import Project, compiled, raises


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


def test_a_second_package_cannot_replace_the_firsts_kernels(project, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    first, copy, second = (f"{project.namespace}_{name}" for name in ("first", "copy", "second"))
    for name in (first, copy):
        ferrule.build(project.folder, tmp_path / name)
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    ferrule.build(project.folder, tmp_path / second)
    package, x = importlib.import_module(first), torch.ones(1)
    for other in (lambda: importlib.import_module(second), project.load):
        with raises(f"{project.namespace}::scale is already loaded from {tmp_path / first}"):
            other()
    with raises("so module test_reload cannot replace it"):
        ferrule.define(f"{project.namespace}::scale(Tensor x) -> Tensor", torch.neg)
    assert package.scale(x).item() == importlib.import_module(copy).scale(x).item() == 2
    ferrule.build(project.folder, tmp_path / first)
    assert importlib.reload(package).scale(x).item() == 3


def test_one_module_cannot_load_two_libraries_over_each_other(project, tmp_path):
    other = Project(tmp_path / "other", project.namespace)
    other.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    library = project.load()
    with raises(f"so {other.folder}/ops.yaml cannot replace it"):
        other.load()
    assert library.scale(torch.ones(1)).item() == 2


def test_a_folder_in_the_cache_belongs_to_its_manifest(project):
    assert project.factor() == 2
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    assert ferrule.load(ferrule.build(project.folder)).scale(torch.ones(1)).item() == 3


def test_an_inline_library_belongs_to_the_module_that_loaded_it(project):
    def factor(module, number):
        manifest, source, reference = (
            (project.folder / name).read_text() for name in ("ops.yaml", "kernel.c", "reference.py")
        )
        files = {"kernel.c": source.replace("FACTOR 2", f"FACTOR {number}"), "reference.py": reference}
        scope = {"__name__": module, "ferrule": ferrule, "manifest": manifest, "files": files}
        return eval("ferrule.load_inline(manifest, files)", scope).scale(torch.ones(1)).item()

    assert [factor("notebook", 2), factor("notebook", 3)] == [2, 3]
    with raises("from module notebook, so module package cannot replace it"):
        factor("package", 2)
