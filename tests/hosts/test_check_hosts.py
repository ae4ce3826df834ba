"""`ferrule check --host`."""

import pytest

import ferrule
from host_support import EXAMPLE
from support import cli

HOSTS = "numpy", "jax", "onnx", "libtorch", "bundle"


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_one_build_of_the_example_passes_in_each(host, tmp_path):
    built = ferrule.build(EXAMPLE, tmp_path / "norms")
    said = cli("check", built, "--host", host, "--cases=6", CC="none").stdout
    assert said.endswith("4 passed, 0 failed\n") and ("the gradient of x" in said) == (host != "jax")


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_the_built_in_operators_pass_in_each(host):
    # A process with PyTorch starts for each operator in the last two.
    some = [f"--op={name}" for name in ("attention", "linear", "update_cache", "evaluate_")] * (
        host in HOSTS[3:]
    )
    said = cli("check", "builtin", "--host", host, "--cases=2", f"--tier={ferrule.cpu_tier()}", *some).stdout
    assert " 0 failed" in said and said.count("ok   ") >= (4 if some else 60)


@pytest.mark.parametrize(
    "host", ["numpy", *(pytest.param(host, marks=pytest.mark.slow) for host in HOSTS[1:])]
)
def test_a_wrong_kernel_is_found(project, host):
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    done = cli("check", project.folder, "--host", host, "--cases=3", check=False)
    assert (
        done.returncode == 1
        and "FAIL scale: disagrees with reference" in done.stdout
        and f"--host={host}" in done.stdout
    )


@pytest.mark.slow
def test_a_wrong_gradient_for_jax_is_found(project):
    project.edit("ops.yaml", "    reference:", "    jax_backward: {x: grad * 3}\n    reference:")
    assert (
        "FAIL scale: wrong gradient"
        in cli("check", project.folder, "--host=jax", "--cases=3", check=False).stdout
    )
