"""Ferrule's wheel and the example's, as installed. `make ship` and `make versions` run this."""

import importlib.metadata
import re
import sys
from pathlib import Path

import pytest
import softsign
import torch

import ferrule
from support import compiled, python, run

SCRIPTS = Path(sys.executable).parent


@pytest.mark.parametrize("name", ["ferrule", "softsign"])
def test_one_wheel_serves_every_python(name):
    assert re.search("Tag: py3-none-(many)?linux_", importlib.metadata.distribution(name).read_text("WHEEL"))


def test_the_wheel_has_its_licence():
    assert "MIT License" in importlib.metadata.distribution("ferrule").read_text("licenses/LICENSE")


def test_every_part_is_installed():
    package = Path(ferrule.__file__).parent
    assert Path(sys.prefix).resolve() in package.resolve().parents and (package / "py.typed").is_file()
    assert Path(ferrule.include_path(), "ferrule/vec/portable.h").is_file()
    assert Path(ferrule.cmake_prefix_path(), "lib/cmake/Ferrule/FerruleConfig.cmake").is_file()


def test_the_cuda_kernels_and_the_simulator_are_installed(tmp_path):
    options = ["--device=simulated", "--op=rms_norm", "--cases=4"]
    assert "1 passed, 0 failed" in run(SCRIPTS / "ferrule", "check", "builtin", *options, cwd=tmp_path).stdout


def test_libyaml_comes_with_its_notice():
    native = Path(ferrule.cmake_prefix_path())
    if b"libyaml-0.so" in (native / "bin/ferrulec").read_bytes():
        pytest.skip("this wheel holds no copy of libyaml")
    assert "Permission is hereby granted" in (native / "share/licenses/ferrule/libyaml.txt").read_text()


def test_built_operators_need_no_compiler_no_other_package_and_no_network(tmp_path):
    program = """
        import sys
        sys.modules.update(numpy=None, transformers=None)
        sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
        import ferrule, softsign, torch
        x = torch.ones(1, 1, 1, 4)
        print(ferrule.ops.attention(x, x, x, 0).sum().item(), softsign.softsign(x).sum().item())
        """
    assert python(program, cwd=tmp_path, PATH="", CC="none").stdout == "4.0 2.0\n"


def test_the_example_passes_its_check():
    done = run(SCRIPTS / "ferrule", "check", Path(softsign.__file__).parent, "--cases=8", CC="none")
    assert "2 passed, 0 failed" in done.stdout


def test_the_example_compiles_with_its_backward():
    x = torch.randn(5, 7, requires_grad=True)
    got, wanted = compiled(lambda t: softsign.softsign(t))(x), torch.nn.functional.softsign(x)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(result, x, x) for result in (got, wanted)))


def test_the_built_in_operators_pass_their_check():
    assert " passed, 0 failed" in run(SCRIPTS / "ferrule", "check", "builtin", "--cases=4", CC="none").stdout
