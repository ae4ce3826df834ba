"""AOTInductor packages and TorchScript files, run by a C++ program with no Python."""

import shutil
from pathlib import Path

import pytest
import torch

import ferrule
from host_support import DESCRIBED, EXAMPLE, HOSTED, text_of
from manual import blocks
from support import run

pytestmark = pytest.mark.slow

CALLER = r"""
#include <ferrule/libtorch.h>
#include <fstream>
#include <iostream>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/script.h>

// MODEL DATA LIBRARY...: DATA has a tuple of inputs, and gets the outputs.
int main(int count, char **words) try {
    const std::string model = words[1];
    for (int i = 3; i < count; i++) ferrule::register_library(words[i]), ferrule::register_library(words[i]);
    std::ifstream in(words[2], std::ios::binary);
    const std::vector<char> bytes(std::istreambuf_iterator<char>(in), {});
    const std::vector<c10::IValue> inputs = torch::jit::pickle_load(bytes).toTuple()->elements();
    at::manual_seed(0);
    c10::IValue outputs;
    if (model.ends_with(".pt2")) {
        std::vector<at::Tensor> tensors;
        for (const auto &input : inputs) tensors.push_back(input.toTensor());
        outputs = torch::inductor::AOTIModelPackageLoader(model).run(tensors);
    } else {
        auto module = torch::jit::load(model);
        for (int i = 0; i < 3; i++) at::manual_seed(0), outputs = module.forward(inputs); // it optimises the third
        if (outputs.isTensor() && outputs.toTensor().requires_grad()) outputs.toTensor().sum().backward();
    }
    const std::vector<char> saved = torch::jit::pickle_save(outputs);
    std::ofstream(words[2], std::ios::binary).write(saved.data(), saved.size());
} catch (const std::exception &error) {
    std::cerr << error.what();
    return 1;
}

void as_the_manual_has_it(at::Tensor x) { MANUAL }
"""


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder, libtorch, own = (
        tmp_path_factory.mktemp("libtorch"),
        Path(torch.__file__).parent,
        ferrule.cmake_prefix_path(),
    )
    (folder / "main.cpp").write_text(CALLER.replace("MANUAL", blocks("hosts", "cpp")[0]))
    flags = [
        f"-I{own}/include",
        "-isystem",
        libtorch / "include",
        "-std=c++20",
        "-Wall",
        "-Wextra",
        "-Werror",
    ]
    flags += [word for home in (libtorch, own) for word in (f"-L{home}/lib", f"-Wl,-rpath,{home}/lib")]
    run(
        "c++",
        folder / "main.cpp",
        *flags,
        "-lferrule_torch",
        "-lferrule",
        "-ltorch_cpu",
        "-lc10",
        "-o",
        folder / "main",
    )
    assert not any("python" in line.split()[0] for line in run("ldd", folder / "main").stdout.splitlines())
    built = (
        ferrule.build(EXAMPLE),
        ferrule.build(HOSTED),
        ferrule._build.paths.builtin_library() / "libferrule_ops.so",
    )

    def call(model, *inputs, libraries=built):
        torch.save(inputs, folder / "data")
        done = run(folder / "main", model, folder / "data", *libraries, check=False)
        assert done.returncode in (0, 1)
        return done.stderr if done.returncode else torch.load(folder / "data", weights_only=False)

    ferrule.load(EXAMPLE), ferrule.load(HOSTED)
    return call


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x):
        y = torch.ops.norms.rms_norm(x, self.weight, 0.5) + 1
        torch.ops.norms.add_(y, x, 2)
        torch.ops.norms.add_(y, x, 0.25)
        row = y[0].clone()
        torch.ops.hosted.noise_(row)
        first, second = torch.ops.norms.dropout(y, 0.25), torch.ops.norms.dropout(y, 0.25)
        return [
            row,
            first,
            second,
            torch.ops.ferrule.rms_norm(y, self.weight, 0.0),
            torch.ops.hosted.head(row, x.size(0)),
        ]


def eagerly(model, x):
    torch.manual_seed(0)
    return model(x)


def test_an_aotinductor_package(call, tmp_path):
    model, path = Block(), str(tmp_path / "block.pt2")
    program = torch.export.export(
        model, (torch.randn(3, 8),), dynamic_shapes=({0: torch.export.Dim("rows", max=8)},)
    )
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    x = torch.randn(5, 8)
    got = call(path, x)
    # AOTInductor draws in an order of its own.
    torch.testing.assert_close(got, eagerly(torch._inductor.aoti_load_package(path), x))
    torch.testing.assert_close(got[3], model(x)[3])
    assert not torch.equal(got[1], got[2]) and ((got[0] - model(x)[0]).abs() < 1).all()
    assert "Could not find schema" in call(path, x, libraries=())


def test_a_torchscript_file(call, tmp_path):
    model, x = Block(), torch.randn(5, 8)
    torch.jit.script(model).save(path := tmp_path / "block.pt")
    torch.testing.assert_close(call(path, x), eagerly(model, x))
    assert "rms_norm: weight must have size 7 in dimension 0 (D) to match T[D], got float32[8]" in call(
        path, x[:, 1:]
    )
    assert "norms::add_: residual requires grad, but gradients need Python" in call(path, x.requires_grad_())


def scripted(path, source):
    torch.jit.CompilationUnit(source + "\n").forward.save(str(path))
    return path


def test_scalars_generators_and_gradients(call, tmp_path):
    source = """
def forward(x: Tensor, text: str, a: number, b: number, c: number, d: number):
    values = [a, b, c, d]
    made = torch.Generator(seed=7)
    described = torch.ops.hosted.describe(x, values, text, [4, -5], 1 / 3, False)
    return torch.ops.norms.dropout(x, 0.5, generator=made), described, torch.ops.hosted.pick(values, 0)[0]
"""
    x, text = torch.randn(100), DESCRIBED[0][1]
    # TorchScript's numbers are neither booleans nor complex.
    said = call(scripted(tmp_path / "values.pt", source), x, text, *DESCRIBED[0][0][1:-1])
    assert not isinstance(said, str), said
    dropped, described, picked = said
    made = torch.Generator().manual_seed(7)  # TorchScript makes it once, for all three runs
    assert torch.equal(dropped, [torch.ops.norms.dropout(x, 0.5, generator=made) for _ in range(3)][-1])
    assert text_of(described) == DESCRIBED[1].replace("complex128 1 1 -2; ", "").removeprefix("bool 1 1 0; ")
    assert picked == -(2**63)
    path = scripted(
        tmp_path / "norm.pt", "def forward(x: Tensor):\n    return torch.ops.norms.rms_norm(x, x)"
    )
    assert "derivative for norms::rms_norm is not implemented" in call(path, x.requires_grad_())


def test_a_bundle_is_registered_and_a_clash_is_refused(call, tmp_path):
    path = scripted(
        tmp_path / "norm.pt", "def forward(x: Tensor):\n    return torch.ops.norms.rms_norm(x, x)"
    )
    x, bundle = torch.randn(4), ferrule.build(EXAMPLE, tmp_path / "bundle", bundle=True)
    assert torch.equal(call(path, x, libraries=[bundle]), torch.ops.norms.rms_norm(x, x))
    twin = shutil.copytree(bundle, tmp_path / "twin")
    assert "norms::rms_norm is already defined" in call(path, x, libraries=[bundle, twin])
    assert "cannot load an operator library" in call(path, x, libraries=[tmp_path])
