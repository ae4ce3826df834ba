"""What an author's editor, type checker, notebook and debugger see."""

import json
import shutil
import sys

import jsonschema
import pytest
import torch
import yaml

import ferrule
from support import KERNEL, MANIFEST, ROOT, cli, ferrulec, raises, run


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    cli("new", folder := tmp_path_factory.mktemp("editor") / "my ops")
    return folder


def test_clangd_finds_no_error(new):
    (entry,) = json.loads((new / "compile_commands.json").read_text())
    assert run(*entry["arguments"], "-fsyntax-only", cwd=entry["directory"]).stderr == ""
    if not (clangd := shutil.which("clangd") or shutil.which("clangd-14")):
        pytest.skip("needs clangd")
    assert " 0 errors" in run(clangd, f"--check={new / 'kernels.c'}", "--check-lines=1").stderr


def test_a_build_refreshes_them_even_if_it_fails_and_keeps_the_authors_own(project):
    project.write(
        "ops.yaml",
        MANIFEST.replace(
            "sources: [kernel.c]", "typed_sources: {T: kernel.c}\ntypes: {T: [float32]}"
        ).replace("float32[N]", "T[N]"),
    )
    project.load()
    assert sorted(path.name for path in project.folder.iterdir()) == ["kernel.c", "ops.yaml", "reference.py"]
    project.edit("kernel.c", "float *x", "fr_element *x")
    ferrule.build(project.folder)
    (entry,) = json.loads((project.folder / "compile_commands.json").read_text())
    run(*entry["arguments"], "-fsyntax-only")
    project.write("compile_commands.json", "[]")
    project.edit("ops.yaml", "[N]", "[Length]")
    with raises("N", ferrule.BuildError):
        project.load()
    assert "int64_t Length" in (project.folder / f".ferrule/ops/{project.namespace}.h").read_text()
    assert (project.folder / "compile_commands.json").read_text() == "[]"


def test_the_json_schema_takes_every_manifest_here_and_refuses_a_slip(new):
    assert "$schema=.ferrule/ops.schema.json" in (new / "ops.yaml").read_text()
    schema = json.loads((new / ".ferrule/ops.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    for path in (
        new / "ops.yaml",
        *ROOT.glob("ops/**/*.yaml"),
        *ROOT.glob("examples/*/*.yaml"),
        ROOT / "tests/zoo/ops.yaml",
    ):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    for slip in (
        {"ops": [{"func": "f() -> ()", "dispach": {}}]},
        {"ops": [{"doc": "x"}]},
        {"ops": [{"func": "", "autocast": "half"}]},
    ):
        assert not jsonschema.Draft7Validator(schema).is_valid(slip)
    manual = (ROOT / "docs/manifest.md").read_text()
    keys = {*schema["properties"], *schema["definitions"]["entry"]["properties"]}
    assert [key for key in keys if f"`{key}`" not in manual and f"`{key}:" not in manual] == []


@pytest.mark.slow
def test_mypy_sees_the_signatures(new):
    (new / "use.py").write_text(
        "import torch, my_ops\nreveal_type(my_ops.scale_rows(torch.ones(1), torch.ones(1), alpha='x'))\n"
    )
    out = run(
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "use.py",
        cwd=new,
        check=False,
        MYPYPATH=str(ROOT / "python"),
    ).stdout
    assert (
        'Argument "alpha" to "scale_rows" has incompatible type "str"' in out
        and "torch._tensor.Tensor" in out
        and "Found 1 error" in out
    )


def test_the_stub_has_each_overload():
    stub = ferrulec(ROOT / "tests/zoo/ops.yaml", "--stub").stdout
    compile(stub, "zoo.pyi", "exec")
    assert stub.count("@_fr.overload") >= 2


def test_load_inline_builds_once_and_takes_edits():
    manifest = MANIFEST.replace("NS", "notebook").replace("    reference: reference.py:scale\n", "")
    source, x = KERNEL.replace("NS", "notebook"), torch.ones(1)
    first = ferrule.load_inline(manifest, source)
    assert first.scale(x) == 2 and ferrule.load_inline(manifest, source) is first
    assert (
        ferrule.load_inline(
            manifest.replace("sources: [kernel.c]", ""), source.replace("FACTOR 2", "FACTOR 3")
        ).scale(x)
        == first.scale(x)
        == 3
    )
    with raises("kernel.c:4:", ferrule.BuildError):
        ferrule.load_inline(manifest, source.replace("a->x", "a->y"))
    for files in ({"../kernel.c": source}, {"ops.yaml": ""}, {"kernel.c": b""}):
        with raises("plain file names", ValueError):
            ferrule.load_inline(manifest, files)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_in_a_debug_build(new):
    program = (
        "import ferrule, torch; ferrule.load('.', debug=True).scale_rows(torch.ones(2, 3), torch.ones(3))"
    )
    assert cli("build", new, "--debug").stdout != cli("build", new).stdout
    commands = [
        f"-ex={command}"
        for command in ("set breakpoint pending on", "break scale_rows_cpu", "run", "print a->D")
    ]
    out = run(
        "gdb",
        "-batch",
        "-nx",
        *commands,
        "--args",
        sys.executable,
        "-c",
        program,
        cwd=new,
        DEBUGINFOD_URLS="",
    ).stdout
    assert "$1 = 3" in out and "kernels.c:" in out
