import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import ferrule
from ferrule import BuildError
from support import cli, ferrulec, python, raises, run


@pytest.fixture
def spy(tmp_path, monkeypatch):
    """Makes CC a script that counts its runs, and first runs the shell code in `hook` if there is any."""

    class Spy:
        script, log, hook = tmp_path / "spy cc", tmp_path / "runs", tmp_path / "hook"

        def ran(self):
            count = len(self.log.read_text())
            self.log.write_text("")
            return count > 0

    Spy.log.write_text("")
    Spy.script.write_text(
        f'#!/bin/sh\necho >> "{Spy.log}"\ncc "$@" || exit\n[ ! -e "{Spy.hook}" ] || . "{Spy.hook}"\n'
    )
    Spy.script.chmod(0o755)
    monkeypatch.setenv("CC", str(Spy.script))
    return Spy()


def test_a_warm_load_starts_no_process(project, monkeypatch):
    first = project.load()
    os.utime(project.folder / "kernel.c")
    moved = shutil.copytree(project.folder, project.folder.with_name("moved"))
    monkeypatch.setattr(subprocess, "Popen", None)
    assert (
        project.load() is first
        and ferrule.load(moved) is first
        and ferrule.load(project.folder / "ops.yaml") is first
    )


def test_a_header_a_flag_or_the_compiler_rebuilds(project, spy, monkeypatch):
    project.write("deep headers/factor.h", "#ifndef FACTOR\n#define FACTOR 3\n#endif\n")
    project.edit("kernel.c", "#define FACTOR 2", "#include <factor.h>")
    project.edit("ops.yaml", "ops:", "include_dirs: [deep headers]\nops:")
    assert project.factor() == 3 and spy.ran()
    assert project.factor() == 3 and not spy.ran()
    project.edit("deep headers/factor.h", "3", "4")
    assert project.factor() == 4
    project.edit("deep headers/factor.h", "4", "3")
    spy.ran()
    assert project.factor() == 3 and not spy.ran()
    monkeypatch.setenv("CFLAGS", "-DFACTOR=5")
    assert project.factor() == 5
    monkeypatch.delenv("CFLAGS")
    spy.script.write_text(spy.script.read_text().replace('cc "$@"', 'cc -DFACTOR=6 "$@"'))
    assert project.factor() == 6
    project.edit("ops.yaml", "ops:", "cflags: [-UFACTOR, -DFACTOR=(3 + 4)]\nops:")
    assert project.factor() == 7


def test_a_library_from_the_manifest_is_linked_and_tracked(project):
    project.edit("kernel.c", "#define FACTOR 2", "float factor(void);\n#define FACTOR factor()")
    project.edit("ops.yaml", "ops:", "library_dirs: [lib]\nlibraries: [factor]\nops:")
    for value in (8, 9):
        source = project.write("lib/factor.c", f"float factor(void) {{ return {value}; }}")
        run("cc", "-fPIC", "-c", source, cwd=source.parent)
        run("ar", "rcs", "libfactor.a", "factor.o", cwd=source.parent)
        assert project.factor() == value


def test_odd_paths(project):
    project.write("a $b #c/ü 'k'.c", (project.folder / "kernel.c").read_text())
    project.edit("ops.yaml", "[kernel.c]", json.dumps(["a $b #c/ü 'k'.c"]))
    project.folder = project.folder.rename(project.folder.with_name("my projéct; x"))
    assert project.factor() == 2
    project.edit("a $b #c/ü 'k'.c", "FACTOR 2", "FACTOR 3")
    assert project.factor() == 3


def test_a_namespace_may_share_a_system_headers_name(project):
    project.write(
        "ops.yaml",
        "namespace: math\nsources: [m.c]\nops:\n  - func: root(float x) -> float\n    dispatch: {CPU: root}\n",
    )
    project.write(
        "m.c",
        '#include "math.h"\n#include <math.h>\nfr_status root(fr_context *ctx, const math_root_args *a) { fr_result(ctx, 0)->real = cbrt(a->x); return FR_OK; }',
    )
    assert project.load().root(8.0) == 2


@pytest.mark.parametrize("key", ["sources", "tiered_sources"])
@pytest.mark.filterwarnings("ignore:.*defined but not used")
def test_a_missing_kernel_is_reported_at_its_line(project, key):
    project.edit("ops.yaml", "sources:", f"{key}:")
    project.edit("ops.yaml", "CPU: scale_cpu", "CPU: scale_fast")
    project.edit("kernel.c", "fr_status scale_cpu", "static fr_status scale_cpu")
    with raises(
        "ops.yaml:8:12: error: no source defines `scale_fast`\n        CPU: scale_fast\n             ^",
        BuildError,
    ):
        project.load()


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("ops.yaml", "kernel.c", "kernels.c", "ops.yaml:2:11: error: there is no file"),
        ("ops.yaml", "float32[N]", "float32[N", "ops.yaml:6:"),
        (
            "reference.py",
            "def scale",
            "def other",
            "ops.yaml:10:16: error: reference.py does not define `scale`",
        ),
        ("reference.py", "return", "retur", "reference.py: error: invalid syntax"),
        ("kernel.c", "* FACTOR", "* nowhere()", "implicit declaration"),
        ("kernel.c", "#define FACTOR 2", "int nowhere(void);\n#define FACTOR nowhere()", "nowhere"),
    ],
)
def test_other_build_errors(project, name, old, new, words):
    project.edit(name, old, new)
    with raises(words, BuildError):
        project.load()


def test_missing_tools_and_files(project, monkeypatch):
    with raises("there is no manifest at", FileNotFoundError):
        ferrule.load(project.folder / "nothing")
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(project.folder / "ops.yaml" / "cache"))
    with raises("set FERRULE_CACHE_DIR", BuildError):
        project.load()
    monkeypatch.setenv("CC", "no-such-cc")
    with raises("cannot find the C compiler 'no-such-cc'", BuildError):
        project.load()


def test_the_cache_is_under_xdg_cache_home(project, tmp_path, monkeypatch):
    monkeypatch.delenv("FERRULE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert tmp_path / "xdg/ferrule" in ferrule.build(project.folder).parents


@pytest.mark.parametrize("name", ["record.json", "__init__.py", "*.so", "references/*.py"])
@pytest.mark.parametrize(
    "damage",
    [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:20])],
    ids=["gone", "cut"],
)
def test_a_damaged_entry_is_rebuilt(project, name, damage):
    damage(next(ferrule.build(project.folder).glob(name)))
    assert project.factor() == 2


def builders(project, count):
    command = [sys.executable, "-m", "ferrule", "build", project.folder]
    return [
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        for _ in range(count)
    ]


def test_a_killed_builder_leaves_nothing_in_the_way(project, spy):
    spy.hook.write_text("sleep 60")
    (builder,) = builders(project, 1)
    while not spy.ran():
        assert builder.poll() is None
        time.sleep(0.01)
    os.killpg(builder.pid, signal.SIGKILL)
    builder.communicate()
    spy.hook.unlink()
    assert project.factor() == 2


def test_eight_builders_share_an_empty_cache_with_no_lock(project):
    folders = {builder.communicate()[0].strip() for builder in builders(project, 8)}
    assert len(folders) == 1 and ferrule.load(*folders).scale(torch.ones(1)).item() == 2


def test_each_of_four_builders_shows_the_compilers_message(project):
    project.edit("kernel.c", "return FR_OK;", "return FR_OK")
    for builder in builders(project, 4):
        assert "kernel.c:6:" in builder.communicate()[1] and builder.returncode == 1


def test_a_file_saved_during_the_build_is_built_again(project, spy):
    spy.hook.write_text(
        f'case "$*" in *kernel.c*) rm "{spy.hook}"; sed -i "s/FACTOR 2/FACTOR 3/" kernel.c;; esac'
    )
    assert project.factor() == 3


@pytest.mark.slow
def test_one_build_serves_every_tier(project, spy):
    """So a cache filled on one processor runs on a lesser one."""
    project.edit("ops.yaml", "sources:", "tiered_sources:")
    project.edit(
        "kernel.c", "#define FACTOR 2", "#include <ferrule/vec.h>\n#define FACTOR (FR_LANES + 100 * FR_FUSED)"
    )
    ferrule.build(project.folder)
    spy.ran()
    program = "import sys, ferrule, torch; print(ferrule.cpu_tier(), int(ferrule.load(sys.argv[1]).scale(torch.ones(1))))"
    shapes = {"portable": 4, "avx2": 108, "avx512": 116, "avx512_vnni": 116, "neon": 104, "neon_dotprod": 104}
    shapes |= {"avx_vnni": 108, "avx512_bf16": 116, "neon_i8mm": 104}
    for tier in ferrule.cpu_tiers():
        assert python(program, project.folder, FERRULE_CPU_TIER=tier).stdout.split() == [
            tier,
            str(shapes[tier]),
        ]
    assert not spy.ran()
    assert (
        "FERRULE_CPU_TIER must be one of"
        in python(program, project.folder, FERRULE_CPU_TIER="fast", check=False).stderr
    )


def test_a_built_library_needs_no_compiler_and_no_pytorch_to_build(project, tmp_path):
    built = tmp_path / "shipped"
    python(
        "import sys, ferrule; ferrule.build(*sys.argv[1:]); assert 'torch' not in sys.modules",
        project.folder,
        built,
    )
    assert "torch" not in run("readelf", "--dynamic", "--dyn-syms", *built.glob("*.so")).stdout
    assert ferrule.load(built).scale(torch.ones(1)).item() == 2
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    cli("build", project.folder, "-o", built)
    assert ferrule.load(built).scale(torch.ones(1)).item() == 3
    assert (
        python(
            "import shipped, torch; print(shipped.scale(torch.ones(1)).item())", cwd=tmp_path, CC="none"
        ).stdout
        == "3.0\n"
    )
    assert "will not be overwritten" in cli("build", project.folder, "-o", project.folder, check=False).stderr


def test_the_bridge_links_neither_pytorch_nor_cpp():
    needed = run("readelf", "--dynamic", f"{ferrule.cmake_prefix_path()}/lib/libferrule_torch.so").stdout
    assert "libferrule.so" in needed and not any(
        name in needed for name in ("libtorch", "libc10", "libstdc++")
    )


def test_the_cmake_package(project, tmp_path):
    project.edit(
        "ops.yaml", "sources:", "cflags: ['-DFACTOR=(sizeof \"a; b\" > 1 ? 4 : 0)']\ntiered_sources:"
    )
    project.edit("kernel.c", "#define FACTOR 2", "")
    lines = [
        "cmake_minimum_required(VERSION 3.25)",
        "project(mine C)",
        "find_package(Ferrule REQUIRED)",
        "ferrule_add_library(mine MANIFEST ops.yaml DESTINATION mine)",
    ]
    project.write("CMakeLists.txt", "\n".join(lines))
    run(
        "cmake",
        "-S",
        project.folder,
        "-B",
        tmp_path / "build",
        f"-DCMAKE_PREFIX_PATH={ferrule.cmake_prefix_path()}",
    )
    run("cmake", "--build", tmp_path / "build")
    run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "site")
    assert (
        "1 passed" not in cli("check", tmp_path / "site/mine", "--cases=2", check=False).stdout
    )  # its reference came along, and says 2
    assert ferrule.load(tmp_path / "site/mine").scale(torch.ones(1)).item() == 4


def test_importing_and_loading_leave_the_compiler_stack_alone(project):
    python(
        """
        import sys, ferrule, torch
        torch.ops.ferrule.attention
        ferrule.load(sys.argv[1]).scale(torch.ones(1))
        assert not {"torch._dynamo", "torch._inductor", "transformers"} & sys.modules.keys()
        """,
        project.folder,
    )


@pytest.mark.parametrize("variable", ["CFLAGS", "LDFLAGS", "CC"])
def test_a_lone_quote_in_a_variable(project, monkeypatch, variable):
    monkeypatch.setenv(variable, "cc -DNAME=it's")
    with raises(f"cannot split {variable} into words", BuildError):
        project.load()


def test_no_home_folder(project, monkeypatch):
    for variable in ("FERRULE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with raises("this user has no home folder; set FERRULE_CACHE_DIR", BuildError):
        project.load()


def test_a_reference_that_cannot_be_copied(project, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    with raises("reference.py into the built library: No space left on device", BuildError):
        project.load()


def test_every_macro_that_a_kernel_sees_is_refused_as_a_name(project):
    header = ferrule.build(project.folder) / f"{project.namespace}_glue.c"
    defined = run("cc", "-std=c11", "-dM", "-E", f"-I{ferrule.include_path()}", header).stdout
    names = re.findall(r"^#define ([A-Za-z]\w*) ", defined, re.M)
    manifest = project.folder / "ops.yaml"
    assert "INT8_MAX" in names
    for name in names:
        manifest.write_text(f"namespace: macros\nops:\n  - func: op(int {name}) -> ()\n")
        assert f"`{name}`" in ferrulec(manifest, "--check", check=False).stderr
