"""The manual's commands and examples, run as they are written. test_manual_models.py has those with a model."""

import collections
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

import ferrule
import ferrule.cli
from ferrule._build.nvcc import nvcc
from manual import PAGES, blocks, commands
from support import ROOT, cli, ferrulec, python, run

# What the tests run. tests/installed has the `sh` of building and kernels, and CI that of the README.
TESTED = {
    "README": {"sh": 1, "yaml": 1, "c": 1, "python": 2},
    "attention": {"python": 1},
    "backends": {"yaml": 1, "python": 1, "c": 1},
    "building": {"python": 2, "cmake": 1, "sh": 1},
    "checking": {"sh": 1, "python": 1},
    "checkpoints": {"python": 1},
    "cuda": {"yaml": 1, "c": 3, "sh": 1, "python": 1},
    "debugging": {"sh": 3},
    "engine": {"python": 1, "c": 1},
    "exporting": {"sh": 3, "python": 3},
    "hosts": {"sh": 3, "python": 4, "c": 1, "cpp": 1},
    "kernels": {"c": 5, "sh": 1},
    "manifest": {"yaml": 12, "python": 1},
    "migrating": {"python": 3, "yaml": 2, "c": 1, "sh": 4},
    "models": {"python": 3, "sh": 1},
    "programs": {"python": 1},
    "pytorch": {"python": 2},
    "quantization": {"python": 1},
    "serving": {"sh": 2, "python": 3},
    "tutorial": {"yaml": 1, "c": 1, "python": 2, "sh": 1, "text": 1},
}
IMPORTS = "import ferrule, torch\n"


def shell(line, folder, **variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return run("bash", "-ec", line, cwd=folder, PATH=path, **variables)


@pytest.fixture
def readme(tmp_path):
    (tmp_path / "ops.yaml").write_text(blocks("README", "yaml")[0])
    (tmp_path / "scale.c").write_text(blocks("README", "c")[0])
    (tmp_path / "use.py").write_text(blocks("README", "python")[0] + "print(y.tolist())")
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_no_example_is_left_out(page):
    found = collections.Counter(re.findall(r"^```(\w+)", PAGES[page].read_text(), re.M))
    wanted = TESTED.get(page, {})
    assert {k: n for k, n in found.items() if k not in ("text", "mermaid") or k in wanted} == wanted


@pytest.mark.parametrize("page", PAGES)
def test_links_targets_and_flags_exist(page):
    text = re.sub(r"^```.*?^```", "", PAGES[page].read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", text)):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
    for target in re.findall(r"`make ([\w-]+)", text):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    (parsers,) = (action.choices for action in ferrule.cli._parser()._actions if action.choices)
    for command, rest in re.findall(r"`ferrule (\w+)([^`]*)`", text):
        assert {*re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest)} <= {*parsers[command]._option_string_actions}


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    text = PAGES["tutorial"].read_text()
    (tmp_path / "norm").mkdir()
    for name, contents in re.findall(r"^`(norm/[\w.]+)`:\n\n```\w+\n(.*?)^```", text, re.M | re.S):
        (tmp_path / name).write_text(contents)
    check = shlex.split(commands("tutorial")[0])[1:]
    assert cli(*check, cwd=tmp_path).stdout.endswith("2 passed, 0 failed\n")
    assert python(blocks("tutorial", "python")[-1], cwd=tmp_path).stdout == blocks("tutorial", "text")[0]

    source = tmp_path / "norm/norm.c"
    source.write_text(source.read_text().replace("d < a->D", "d <= a->D", 1))
    assert (
        "write out of bounds" in cli(*check, "--op=rms_norm", "--cases=4", cwd=tmp_path, check=False).stdout
    )


def test_the_readmes_operator_in_a_script_and_a_notebook(readme):
    inline, typed = blocks("building", "python")
    program = f"""
from typing import TYPE_CHECKING
{(readme / "use.py").read_text()}
manifest = open("ops.yaml").read().replace("sources: [scale.c]", "")
source, reference = open("scale.c").read().replace("= a->x.data", "= (float *)a->x.data").replace("= a->weight", "= (float *)a->weight"), ""
{inline}{typed}
print(ops.scale_rows(y, y[0]).tolist(), demo.scale_rows(y, y[0]).sum().item())
"""
    assert python(program, cwd=readme).stdout.splitlines() == [
        "[[0.0, 1.0, 2.0], [0.0, 1.0, 2.0]]",
        "[[0.0, 1.0, 4.0], [0.0, 1.0, 4.0]] 10.0",
    ]
    assert blocks("building", "cmake")[0] in (ROOT / "examples/ship_a_wheel/CMakeLists.txt").read_text()


def test_the_manifest_reference(tmp_path):
    entries = [entry for entry in blocks("manifest", "yaml") if entry.startswith("- func: ")]
    (tmp_path / "ops.yaml").write_text("namespace: manual\nops:\n" + "".join(entries))
    assert len(entries) == 11 and ferrulec(tmp_path / "ops.yaml", "--check").stderr == ""

    (tmp_path / "functions.yaml").write_text("- func: two() -> int\n")
    (tmp_path / "kernels.c").write_text(
        '#include "mine.h"\n'
        "fr_status mine_two_kernel(fr_context *ctx, const mine_two_args *a) { fr_result(ctx, 0)->integer = 2; return FR_OK; }"
    )
    program = IMPORTS + blocks("manifest", "python")[0] + "print(torch.ops.mine.two())"
    assert python(program, cwd=tmp_path).stdout == "2\n"


def test_the_kernels_fragments_compile(readme):
    prototype, loops, state, results, builtins = blocks("kernels", "c")
    header, _, call = builtins.partition("\n")
    state_type, state_use = state.splitlines(keepends=True)
    (readme / "scale.c").write_text(f"""{header}
{prototype}{loops}
typedef int plan;
static fr_status make_plan(fr_context *ctx, void *memory) {{ return FR_OK; }}
static void destroy_plan(void *memory) {{}}
{state_type}
fr_status others(fr_context *ctx, const struct {{ fr_tensor self, output, x, y; }} *a, int rows, int count, int i) {{
{state_use}{results}{call}
return FR_OK;
}}""")
    with pytest.warns(match="unused"):
        assert (ferrule.build(readme) / "libdemo_ops.so").is_file()


@pytest.mark.slow
def test_checking(readme):
    """In bytes, so that `--large` needs little memory."""
    manifest = blocks("README", "yaml")[0].partition("    backward")[0]
    (readme / "ops.yaml").write_text(manifest.replace("float32", "uint8"))
    (readme / "scale.c").write_text(blocks("README", "c")[0].replace("float", "uint8_t"))
    assert blocks("debugging", "sh")[1].strip() in blocks("checking", "sh")[0]
    for line in commands("checking"):
        assert "1 passed, 0 failed" in shell(line.replace("DIR", "."), readme).stdout


def test_a_comparison_of_your_own():
    exec(blocks("checking", "python")[0], scope := {})
    edges = torch.tensor([[0, 1], [2, 3]])
    assert scope["same_edges"](edges, edges.flip(1)) and not scope["same_edges"](edges, edges.flip(0))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_debugging(readme):
    debugger, _, sanitized = blocks("debugging", "sh")
    assert "[[0.0, 1.0, 2.0]" in shell(sanitized, readme).stdout
    (readme / "use.py").write_text((readme / "use.py").read_text().replace('.yaml"', '.yaml", debug=True'))
    start, *typed = debugger.splitlines()
    (readme / "typed").write_text("".join(line[5:].partition("#")[0] + "\n" for line in typed))
    said = shell(f"{start} < typed", readme, DEBUGINFOD_URLS="").stdout
    assert "D = 3" in said and "$2 = {2, 3}" in said and "$3 = {1, 1, 1, 1, 1, 1" in said


def test_a_back_end(tmp_path):
    shutil.copytree(ROOT / "examples/backend", tmp_path, dirs_exist_ok=True)
    (tmp_path / "ops.yaml").write_text(blocks("backends", "yaml")[0])
    kernels = re.split(r"(?=^fr_status )", (tmp_path / "kernels.c").read_text(), flags=re.M)
    kept = [kernels[0], *(k for k in kernels if re.match(r"fr_status aten_(relu|_copy_from)_", k))]
    (tmp_path / "kernels.c").write_text("".join(kept) + blocks("backends", "c")[0])
    load, use = blocks("backends", "python")[0].splitlines()
    assert python(f"{IMPORTS}{load}\nprint({use}\n)", cwd=tmp_path).stdout == "tensor([0., 2.])\n"


@pytest.mark.slow
def test_cuda(tmp_path):
    folder = shutil.copytree(ROOT / "examples/cuda_add", tmp_path / "examples/cuda_add")
    kernel, state, report = blocks("cuda", "c")
    declarations, _, uses = state.rpartition("\n\n")
    host, _, device = report.partition("...\n")
    (folder / "ops.yaml").write_text("namespace: cuda_add\n" + blocks("cuda", "yaml")[0])
    (folder / "add.cu").write_text(f"""{kernel}
typedef int cublasHandle_t;
static int cublasCreate(cublasHandle_t *) {{ return 0; }}
static void cublasSetStream(cublasHandle_t, cudaStream_t) {{}}
{declarations}
fr_status on_the_host(fr_context *ctx) {{ {uses} {host} return FR_OK; }}
__global__ void on_the_device(fr_reporter reporter, int64_t i, int64_t index, int64_t length) {{ {device} }}
""")
    for line in commands("cuda")[: 1 + torch.cuda.is_available()]:
        assert "1 passed, 0 failed" in shell(line, tmp_path).stdout
    if not nvcc():  # with it, tests/ops/test_cuda_kernels.py builds them
        assert "nvcc" in python(IMPORTS + blocks("cuda", "python")[0], check=False).stderr


def test_hooks_and_definitions():
    hooks, definitions = blocks("pytorch", "python")
    hooks = hooks.replace("    ...", "    ferrule.ops.hadamard_transform(torch.ones(4))")
    theirs = 'torch.library.define("theirs::op.overload", "(Tensor x) -> Tensor")\n'
    uses = 'print(double(torch.ones(1)), torch.ops.theirs.op.overload(torch.ones(3, device="meta")).shape)'
    first, *profile, last = python(IMPORTS + hooks + theirs + definitions + uses).stdout.splitlines()
    assert "hadamard_transform" in first and "hadamard_transform" in "".join(profile)
    assert last == "tensor([2.]) torch.Size([3])"


def test_pages():
    query, key, value = torch.randn(3, 5, 2, 8)
    names = {"ops": ferrule.ops, "query": query, "key": key, "value": value}
    names |= {"key_pages": torch.zeros(2, 4, 2, 8), "value_pages": torch.zeros(2, 4, 2, 8)}
    names |= {
        "block_tables": torch.tensor([[1, 0]]),
        "sequences": torch.zeros(5).long(),
        "positions": torch.arange(5),
    }
    exec(blocks("attention", "python")[0], names)
    heads_first = (t.transpose(0, 1) for t in (query, key, value))
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    torch.testing.assert_close(names["out"], wanted.transpose(0, 1))


@pytest.mark.slow
def test_the_hosts(tmp_path):
    """tests/hosts compiles its C and its C++."""
    shutil.copytree(ROOT / "examples/rms_norm", tmp_path / "examples/rms_norm")
    for block in blocks("hosts", "sh"):
        shell(block, tmp_path)
    for block in blocks("hosts", "python"):
        quiet = "import onnxruntime; onnxruntime.disable_telemetry_events()\n" * ("onnxruntime" in block)
        assert python(quiet + block, cwd=tmp_path).stdout == block.rpartition("  # ")[2]
