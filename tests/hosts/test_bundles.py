"""Libraries whose users have no Ferrule: bundles, other namespaces, and Hugging Face's kernels."""

import json
import shutil
import sys
import textwrap

import pytest
import torch

import ferrule
from host_support import EXAMPLE, HOSTED
from support import ROOT, cli, python, raises, run

NO_FERRULE = 'import sys; sys.modules["ferrule"] = None\n'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the example's bundle."""
    home = tmp_path_factory.mktemp("bundles")
    cli("build", EXAMPLE, "-o", home / "norms", "--bundle")
    return home


def alone(program, folder, blocked=(), **variables):
    prelude = NO_FERRULE + f"sys.modules.update(dict.fromkeys({blocked!r}))\n"
    return python(prelude + textwrap.dedent(program), cwd=folder, **variables).stdout


def test_it_is_small_and_links_nothing_of_ours(home):
    files = [
        path for path in (home / "norms").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    ]
    assert sum(path.stat().st_size for path in files) < 1_000_000
    for path in (home / "norms").rglob("*.so"):
        needed = [line for line in run("readelf", "--dynamic", path).stdout.splitlines() if "NEEDED" in line]
        assert not any(name in line for line in needed for name in ("ferrule", "torch", "python", "stdc++"))
    assert "MIT License" in (home / "norms/_ferrule/LICENSE").read_text()


def test_pytorch_has_autograd_compile_and_export(home):
    program = """
        import norms, pickle, torch
        assert torch.ops.norms.rms_norm, "registered once PyTorch is there"
        x, weight = torch.randn(3, 8, dtype=torch.float64, requires_grad=True), torch.randn(8).double()
        assert torch.autograd.gradcheck(norms.rms_norm, (x, weight.requires_grad_()))
        def block(x, norm=norms.rms_norm, add=norms.add_):
            add(y := norm(x, weight), x, 2)
            return y
        wanted = block(x, lambda x, w: torch.rms_norm(x, [8], w, 1e-6), lambda y, x, a: y.add_(x, alpha=a))
        got = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)(x)
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in (got, wanted)))
        class Model(torch.nn.Module):
            def forward(self, x):
                return block(x)
        with torch.no_grad():
            torch.export.save(torch.export.export(Model(), (x,)), "model.pt2")
            torch.testing.assert_close(torch.export.load("model.pt2").module()(x), wanted)
        dropout = norms._library._fr_library.definitions["norms::dropout"]  # whose reference imports ferrule
        drawn = [f(x.detach(), 0.5, generator=torch.Generator().manual_seed(0)) for f in (norms.dropout, dropout.reference)]
        torch.testing.assert_close(*drawn)
        print(pickle.loads(pickle.dumps(norms.add_)) is norms.add_, "libferrule.so" in open("/proc/self/maps").read())
        """
    assert alone(program, home, PATH="", CC="none") == "True False\n"


def test_the_other_frameworks_need_no_pytorch(home):
    pytest.importorskip("jax")
    program = """
        import numpy, norms.numpy
        x = numpy.float32([3, 4])
        print(norms.numpy.rms_norm(x, x).round(2), "jax" in sys.modules)
        import jax
        print(numpy.array(jax.grad(lambda w: norms.jax.rms_norm(x, w).sum())(x)).round(2))
        """
    assert alone(program, home, ["torch"]) == "[2.55 4.53] False\n[0.85 1.13]\n"


def another_release(bundle):
    """Its runtime, in C and in Python, has other words, so a test can tell whose code ran."""
    for name, old, new in (
        ("libferrule_bundle.so", b"must have %s to match", b"MUST have %s to match"),
        ("_torch/autograd.py", b"requires grad, but", b"REQUIRES grad, but"),
    ):
        path = bundle / "_ferrule" / name
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["ferrule, norms, later", "later, torch, norms, ferrule"])
def test_two_releases_and_ferrule_in_one_process(home, tmp_path, order):
    shutil.copytree(home / "norms", tmp_path / "norms")
    another_release(ferrule.build(EXAMPLE, tmp_path / "later", namespace="later", bundle=True))
    program = f"""
        import {order}
        import jax, numpy, onnxruntime, pytest, torch
        own = ferrule.load(sys.argv[1], namespace="own")
        x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8)
        for library, must, requires in ((norms, "must", "requires"), (later, "MUST", "REQUIRES"), (own, "must", "requires")):
            pytest.raises(RuntimeError, library.rms_norm, x, weight[1:]).match(f"weight {{must}} have size 8")
            pytest.raises(RuntimeError, library.dropout, x).match(f"x {{requires}} grad")
        pytest.raises(RuntimeError, later.numpy.rms_norm, numpy.ones(2), numpy.ones(3)).match("MUST")

        class Model(torch.nn.Module):
            def forward(self, x):
                y = ferrule.ops.rms_norm(x, weight, 0.0)
                for library in (norms, later, own):
                    library.add_(y[1], library.rms_norm(x, weight)[0], 2)
                return y
        got, wanted = torch.compile(Model(), fullgraph=True, dynamic=True)(x), Model()(x)
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in (got, wanted)))
        assert torch.compiler.config.cache_key_tag.count("+ferrule") == 3

        onnxruntime.disable_telemetry_events()
        later.onnx.export(Model().eval(), (x,), "model.onnx")
        norms.onnx.register(options := onnxruntime.SessionOptions())
        for library in (later, own, "builtin"):
            ferrule.onnx.register(options, library)
        (y,) = onnxruntime.InferenceSession("model.onnx", options).run(None, {{"x": x.detach().numpy()}})
        numpy.testing.assert_allclose(y, wanted.detach(), 1e-5, 1e-5)
        both = jax.jit(lambda t: norms.jax.add_(t, later.jax.add_(t, ferrule.load(sys.argv[1], framework="jax").add_(t, t))))
        print(both(jax.numpy.ones(1)))
        """
    assert python("import sys\n" + textwrap.dedent(program), EXAMPLE, cwd=tmp_path).stdout.endswith("[4.]\n")


def test_a_namespace_renames_a_build_with_no_edit_to_its_c(tmp_path):
    renamed = ferrule.load(HOSTED, namespace="renamed")
    x = torch.ones(2, requires_grad=True)
    with ferrule.profile() as profile:
        renamed.copy(x).sum().backward()  # whose formula names torch.ops.hosted
        assert torch.ops.renamed.doubled(x.detach()).tolist() == [2, 2]  # as its reference does
    assert {row.op for row in profile.rows} == {"renamed::copy", "renamed::doubled", "renamed::sum_into"}
    assert renamed.copy.__doc__.startswith("renamed::copy(")
    built = ferrule.build(HOSTED, tmp_path / "built", namespace="renamed")
    assert not any("renamed" in stub.read_text() for stub in HOSTED.glob("*.pyi"))
    with raises("is built already, as renamed; only a build of its sources can be other", ValueError):
        ferrule.load(built, namespace="other")
    with raises("the namespace `_ferrule_x` is reserved", ferrule.BuildError):
        ferrule.build(HOSTED, namespace="_ferrule_x")


def test_an_exported_model_tells_two_names_of_one_library_apart(project, tmp_path):
    first = project.load()
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    second = ferrule.load(project.folder, namespace=f"{project.namespace}_again")

    class Model(torch.nn.Module):
        def forward(self, x):
            return first.scale(x) + 10 * second.scale(x)

    ferrule.export(Model().eval(), tmp_path / "model", [(torch.ones(3),)])
    assert (
        ferrule.load_model(tmp_path / "model", trust_libraries=True)(torch.ones(3).numpy()).tolist()
        == [32] * 3
    )


def test_a_folder_changes_between_plain_and_bundled(project, tmp_path):
    out = ferrule.build(project.folder, tmp_path / "out")
    ferrule.build(out, out, bundle=True)
    assert not [*out.glob("*.so")] and ferrule.load(out).scale(torch.ones(1)).item() == 2
    ferrule.build(project.folder, out)
    assert not (out / "numpy.py").exists() and [*out.rglob("*.so")] == [*out.glob("*.so")]
    with raises("a bundle needs a folder to be written to", ValueError):
        ferrule.build(project.folder, bundle=True)
    with raises("will not be overwritten", ferrule.BuildError):
        ferrule.build(project.folder, project.folder, bundle=True)


@pytest.mark.slow
def test_a_wheel_from_cmake(tmp_path):
    project = shutil.copytree(ROOT / "examples/ship_a_wheel", tmp_path / "project")
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", project)
    program = """
        import softsign, torch
        softsign.softsign(x := torch.ones(1, requires_grad=True)).backward()
        print(x.grad.item(), softsign.numpy.softsign(x.detach()))
        """
    assert alone(program, tmp_path / "site") == "0.25 [0.5]\n"


@pytest.mark.slow
def test_kernelize_puts_its_layer_in_a_llama(tmp_path):
    pytest.importorskip("kernels")
    cli("build", EXAMPLE, "-o", tmp_path / "kernel", "--layout", "kernels")
    (metadata,) = tmp_path.glob("kernel/build/torch-stable-abi210-cpu-*-linux/metadata.json")
    namespace = json.loads(metadata.with_name("_library").joinpath("library.json").read_text())["namespace"]
    assert namespace.startswith("norms_")
    program = """
        import kernels, pathlib, torch, transformers
        path, x = pathlib.Path("kernel"), torch.tensor([3.0, 4.0])
        print(kernels.get_local_kernel(path).rms_norm(x, x).round(decimals=2))
        config = transformers.LlamaConfig(vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
        model, tokens = transformers.LlamaForCausalLM(config), torch.tensor([[1, 2, 3]])
        def step():
            logits = model(tokens).logits
            return logits, *torch.autograd.grad(logits.square().sum(), [*model.parameters()])
        wanted = step()
        with kernels.use_kernel_mapping({"RMSNorm": {"cpu": kernels.LocalLayerRepository(path, layer_name="RMSNorm")}}, inherit_mapping=False):
            kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(step(), wanted)
        print({event.key for event in profile.key_averages() if event.key.startswith("norms")} >= {NAME + "::rms_norm"})
        """
    printed = alone(program.replace("NAME", repr(namespace)), tmp_path, HF_HUB_DISABLE_TELEMETRY="1")
    assert printed == "tensor([2.5500, 4.5300])\nTrue\n"


def test_each_build_for_kernels_has_a_name_of_its_own(project, tmp_path):
    kernels = pytest.importorskip("kernels")
    first = ferrule.build(project.folder, tmp_path / "first", layout="kernels")
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    second = ferrule.build(project.folder, tmp_path / "second", layout="kernels")
    assert [kernels.get_local_kernel(path).scale(torch.ones(1)).item() for path in (first, second)] == [2, 3]


@pytest.mark.parametrize(
    "spelling",
    [
        "from torch import ops\nown = lambda: ops.NS",
        "own = lambda: getattr(torch.ops, 'NS')",
        "from torch.ops import NS\nown = lambda: NS",
    ],
)
def test_a_renamed_builds_reference_calls_its_own_operators(project, spelling):
    project.load()
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    twice = "  - func: twice(Tensor x) -> Tensor\n    tensors: {'x, return': 'float32[N]'}\n    reference: twice.py:twice\n"
    project.write("ops.yaml", (project.folder / "ops.yaml").read_text() + twice)
    project.write(
        "twice.py", f"import torch\n{spelling}\ndef twice(x):\n    return own().scale(own().scale(x))\n"
    )
    assert ferrule.load(project.folder, namespace=f"{project.namespace}_new").twice(torch.ones(1)).item() == 9


def test_a_build_keeps_what_its_author_wrote(project, tmp_path):
    plain = ferrule.build(project.folder, tmp_path / "plain")
    (plain / "onnx.py").write_text("MINE = 1")
    with raises("onnx.py is not Ferrule's, so it will not be overwritten", ferrule.BuildError):
        ferrule.build(project.folder, plain, bundle=True)
    with raises("cannot get a namespace of its own", ValueError):
        ferrule.build(plain, tmp_path / "kernel", layout="kernels")
    (facts,) = ferrule.build(project.folder, tmp_path / "kernel", layout="kernels").glob(
        "build/*/metadata.json"
    )
    facts.write_text(facts.read_text().replace('"other"', '"mit"'))
    ferrule.build(project.folder, tmp_path / "kernel", layout="kernels")
    assert json.loads(facts.read_text())["license"] == "mit"


def test_a_bundle_needs_no_shared_library_of_its_authors(project, tmp_path):
    run(
        "cc",
        "-shared",
        "-fPIC",
        project.write("lib/three.c", "int three(void) { return 3; }"),
        "-o",
        project.folder / "lib/libthree.so",
    )
    project.edit("kernel.c", "#define FACTOR 2", "int three(void);\n#define FACTOR three()")
    project.write(
        "ops.yaml", "library_dirs: [lib]\nlibraries: [three]\n" + (project.folder / "ops.yaml").read_text()
    )
    for source in (project.folder, ferrule.build(project.folder, tmp_path / "plain")):
        with raises("libthree.so, which its users will not have", ferrule.BuildError):
            ferrule.build(source, tmp_path / "bundle", bundle=True)
