"""From source to a first result, in a new process with empty caches, not counting imports."""

from __future__ import annotations

import functools
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ferrule._build.builder import c_compiler, ferrulec
from ferrule_bench.timing import Request, print_table, seconds

_TIMED = """
import time, torch
{imports}
x = torch.arange(4.0)
start = time.perf_counter()
{work}
elapsed = time.perf_counter() - start
assert torch.equal(y, -x)
print(elapsed)
"""

_TORCH_SOURCE = """
at::Tensor negate(const at::Tensor &x) {
    at::Tensor in = x.contiguous(), out = at::empty_like(in);
    for (int64_t i = 0; i < in.numel(); i++) out.data_ptr<float>()[i] = -in.data_ptr<float>()[i];
    return out;
}
TORCH_LIBRARY(peer, m) { m.def("negate", negate); }
"""

_TVM_SOURCE = """
void negate(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
    float *in = static_cast<float *>(x.data_ptr()), *out = static_cast<float *>(y.data_ptr());
    for (int64_t i = 0; i < x.size(0); i++) out[i] = -in[i];
}
"""

_MINIMAL = (
    "#include <ATen/core/Tensor.h>\n#include <ATen/ops/empty_like.h>\n#include <torch/library.h>\n"
    + _TORCH_SOURCE
)
_INLINE = (
    "load_inline('peer', {!r}, is_python_module=False, no_implicit_headers={}); y = torch.ops.peer.negate(x)"
)
_FERRULE = ("import ferrule", f"y = ferrule.load({str(Path(__file__).with_name('negate'))!r}).negate(x)")
_ROUTES = {
    "ferrule.load": _FERRULE,
    "load_inline": (
        "from torch.utils.cpp_extension import load_inline",
        _INLINE.format(_TORCH_SOURCE, False),
    ),
    "load_inline, minimal headers": (
        "from torch.utils.cpp_extension import load_inline",
        _INLINE.format(_MINIMAL, True),
    ),
    "TVM-FFI": (
        "import tvm_ffi.cpp",
        f"y = torch.empty_like(x); tvm_ffi.cpp.load_inline('peer', cpp_sources={_TVM_SOURCE!r}, "
        "functions='negate').negate(x, y)",
    ),
}


def _time_route(route: tuple[str, str], folder: Path, **variables: str) -> float:
    caches = dict.fromkeys(("FERRULE_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TVM_FFI_CACHE_DIR"), str(folder))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    program = _TIMED.format(imports=route[0], work=route[1])
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | caches | {"PATH": path} | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])
    return float(done.stdout.split()[-1])


def _warm_load(folder: Path) -> tuple[float, int]:
    """Its time, and how often it started the compiler."""
    spy, log = folder / "cc", folder / "log"
    spy.write_text(f'#!/bin/sh\necho >> {shlex.quote(str(log))}\nexec {shlex.join(c_compiler())} "$@"\n')
    spy.chmod(0o755)
    _time_route(_FERRULE, folder, CC=str(spy))
    log.write_text("")
    return _time_route(_FERRULE, folder, CC=str(spy)), len(log.read_text())


def _time_generation(folder: Path, count: int) -> float:
    entry = Path(__file__).with_name("negate").joinpath("ops.yaml").read_text().partition("ops:\n")[2]
    manifest = folder / f"{count}.yaml"
    manifest.write_text(
        "namespace: many\nops:\n" + "".join(entry.replace("negate", f"op{i}") for i in range(count))
    )
    commands = [[ferrulec(), manifest, "-o", folder / f"{count}-{turn}"] for turn in range(5)]
    return statistics.median(seconds(functools.partial(subprocess.run, c, check=True)) for c in commands)


def run(request: Request) -> dict[str, Any]:
    times: dict[str, list[float]] = {name: [] for name in _ROUTES}
    errors = {}
    with tempfile.TemporaryDirectory() as scratch:
        for turn in range(1 if request.quick else 3):
            for number, (name, route) in enumerate(_ROUTES.items()):
                try:
                    times[name].append(_time_route(route, Path(scratch, f"{turn}-{number}")))
                except RuntimeError as error:
                    errors[name] = str(error)
        warm, compilers = _warm_load(Path(scratch))
        generation = {count: _time_generation(Path(scratch), count) for count in (1000, 10000)}
    cold = {name: statistics.median(found) for name, found in times.items() if found}
    rows = [
        [name, f"{cold[name]:.2f}", f"{cold[name] / cold['ferrule.load']:.0f}x"]
        if name in cold
        else [name, errors[name], "-"]
        for name in _ROUTES
    ]
    print_table(["cold build of one operator", "seconds", "over ferrule.load"], rows)
    print(f"\nA warm load takes {warm * 1e3:.0f} ms and starts {compilers} compilers.")
    print(
        f"Generating 1,000 operators takes {generation[1000]:.3f} s, and 10,000 take "
        f"{generation[10000] / generation[1000]:.1f} times that."
    )
    return {
        "cold": cold,
        "errors": errors,
        "warm": warm,
        "warm_compilers": compilers,
        "generation": generation,
    }
