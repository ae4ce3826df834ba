"""Whatever a result was made from, a change to it is seen."""

import os
import shutil

import pytest

import ferrule
from support import python, raises, run

FACTOR_OF = """
    import sys, torch, ferrule
    print(ferrule.load(sys.argv[1]).scale(torch.ones(1)).item())
"""


def make_library(project, name, value):
    source = project.write("lib/factor.c", f"float factor(void) {{ return {value}; }}")
    (source.parent / name).unlink(missing_ok=True)
    if name.endswith(".so"):
        run("cc", "-fPIC", "-shared", source, "-o", name, cwd=source.parent)
    else:
        run("cc", "-fPIC", "-c", source, cwd=source.parent)
        run("ar", "rcs", name, "factor.o", cwd=source.parent)


@pytest.fixture
def linking(project):
    project.edit("kernel.c", "#define FACTOR 2", "float factor(void);\n#define FACTOR factor()")
    return project


def test_a_copied_project_runs_its_own_shared_library(linking, tmp_path):
    linking.edit("ops.yaml", "ops:", "library_dirs: [lib]\nlibraries: [factor_of_copy]\nops:")
    make_library(linking, "libfactor_of_copy.so", 3)
    ferrule.build(linking.folder)
    copy = shutil.copytree(linking.folder, tmp_path / "copy")
    make_library(linking, "libfactor_of_copy.so", 4)
    assert python(FACTOR_OF, copy).stdout == "3.0\n"


def test_a_shared_library_that_is_loaded_cannot_change_in_silence(linking):
    linking.edit("ops.yaml", "ops:", "library_dirs: [lib]\nlibraries: [factor_in_use]\nops:")
    make_library(linking, "libfactor_in_use.so", 3)
    assert linking.factor() == 3
    make_library(linking, "libfactor_in_use.so", 4)
    with raises("this process has loaded another libfactor_in_use.so"):
        linking.load()


@pytest.mark.parametrize(
    "flags", ["[lib/libfactor.a]", "[-Llib, -lfactor]", "['-Wl,-L,lib', '-l:libfactor.a']"]
)
def test_an_archive_in_ldflags(linking, flags):
    linking.edit("ops.yaml", "ops:", f"ldflags: {flags}\nops:")
    for value in (3, 4):
        make_library(linking, "libfactor.a", value)
        assert linking.factor() == value


def test_an_archive_that_shadows_another(linking):
    linking.edit("ops.yaml", "ops:", "ldflags: [-Lfirst, -Llib, -lfactor]\nops:")
    make_library(linking, "libfactor.a", 3)
    old = shutil.copytree(linking.folder / "lib", linking.folder / "old")
    make_library(linking, "libfactor.a", 4)
    assert linking.factor() == 4
    old.rename(linking.folder / "first")
    assert linking.factor() == 3


@pytest.mark.parametrize("option", ["-isystem", "-idirafter", "-iquote"])
def test_a_header_found_by_a_flag(project, option):
    project.edit("kernel.c", "#define FACTOR 2", '#include "factor.h"')
    project.edit("ops.yaml", "ops:", f"cflags: [{option}, system]\nops:")
    for value in (3, 4):
        project.write("system/factor.h", f"#define FACTOR {value}")
        assert project.factor() == value


def test_a_large_header_elsewhere_that_keeps_its_size_and_date(project, tmp_path):
    """Package managers that build reproducibly give every file one date."""
    header, entries = tmp_path / "factor.h", []
    project.edit("kernel.c", "#define FACTOR 2", f'#include "{header}"')
    for value in (3, 4, 4):
        header.write_text(f"#define FACTOR {value}" + "\n" * 300_000)
        os.utime(header, (1, 1))
        assert project.factor() == value
        entries.append(ferrule.build(project.folder))
    assert entries[1] == entries[2]


def test_a_new_header_that_shadows_an_old_one(project):
    project.edit("kernel.c", "#define FACTOR 2", '#include "deep/factor.h"')
    project.edit("ops.yaml", "ops:", "include_dirs: [first, second]\nops:")
    project.write("first/other.h", "")
    for value, folder in enumerate(["second", "first", "."], 3):
        project.write(f"{folder}/deep/factor.h", f"#define FACTOR {value}")
        assert project.factor() == value


def test_a_header_that_a_source_only_asked_about(project):
    project.edit(
        "kernel.c",
        "#define FACTOR 2",
        '#if __has_include("big.h")\n#define FACTOR 9\n#else\n#define FACTOR 2\n#endif',
    )
    assert project.factor() == 2
    project.write("big.h", "")
    assert project.factor() == 9


@pytest.mark.slow
def test_compiled_gradients_follow_a_helper_module(project):
    program = """
        import torch, ferrule, helper
        op = ferrule.define("stale::op(Tensor x) -> Tensor", lambda x: helper.f(x), differentiable=True)
        x = torch.ones(1, requires_grad=True)
        print(torch.autograd.grad(torch.compile(lambda t: op(t))(x), x)[0].item())
    """
    for factor in (2, 30):
        project.write("helper.py", f"def f(x):\n    return {factor} * x\n")
        assert python(program, cwd=project.folder, PYTHONDONTWRITEBYTECODE="1").stdout == f"{factor}.0\n"
