import contextlib
import os
import re
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest
import torch

import ferrule
from ferrule._build import tools

ROOT = Path(__file__).resolve().parents[2]

BEFORE_2_13 = torch.__version__ < "2.13"
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone from PyTorch 2.16")


def raises_before(release):
    """Marks what older releases of PyTorch cannot compile. A wrong result there still fails the test."""
    older = torch.__version__ < release
    return pytest.mark.xfail(older, reason=f"needs PyTorch {release}", raises=RuntimeError, strict=True)


MANIFEST = """\
namespace: NS
sources: [kernel.c]
ops:
  - func: scale(Tensor x) -> Tensor
    tensors:
      x, return: float32[N]
    dispatch:
      CPU: scale_cpu
    backward: {x: grad * 2}
    reference: reference.py:scale
"""

KERNEL = """\
#include "NS.h"
#define FACTOR 2
fr_status scale_cpu(fr_context *ctx, const NS_scale_args *a) {
    float *x = a->x.data, *out = a->out.data;
    for (int64_t i = 0; i < a->N; i++) out[i] = x[i] * FACTOR;
    return FR_OK;
}
"""


class Project:
    def __init__(self, folder, namespace):
        self.folder, self.namespace = folder, namespace
        self.write("ops.yaml", MANIFEST)
        self.write("kernel.c", KERNEL)
        self.write("reference.py", "def scale(x):\n    return x * 2\n")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(re.sub(r"\bNS(?=\b|_)", self.namespace, text))
        return path

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def load(self):
        return ferrule.load(self.folder)

    def factor(self):
        return self.load().scale(torch.ones(1)).item()


def run(*command, check=True, cwd=None, input=None, **variables):
    done = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        cwd=cwd,
        input=input,
        env=os.environ | variables,
        timeout=500,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(program, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(program), *arguments, **options)


def cli(*arguments, **options):
    return run(sys.executable, "-m", "ferrule", *arguments, **options)


def ferrulec(*arguments, **options):
    """FERRULEC lets CI run these tests on a sanitized compiler."""
    done = run(os.environ.get("FERRULEC", tools.ferrulec()), *arguments, **options)
    assert (
        done.returncode in (0, 1, 2) and "Sanitizer" not in done.stderr and "runtime error" not in done.stderr
    ), done.stderr
    return done


@contextlib.contextmanager
def raises(words, kind=RuntimeError):
    with pytest.raises(kind, match=re.escape(words)) as caught:
        yield caught


def compiled(function, backend="inductor", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": True, "dynamic": True} | options)


class GraphLog:
    """A Dynamo back end that keeps the graphs it is given."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return graph.forward


def inline(manifest, source, reference=""):
    """A library in a namespace of its own, which is NS in the texts. Gives its module."""
    name = f"inline_{uuid.uuid4().hex[:8]}"
    files = source if isinstance(source, dict) else {"kernels.c": f'#include "NS.h"\n{source}'}
    files |= {"reference.py": "import torch, ferrule\n" + textwrap.dedent(reference)}

    def named(text):
        return re.sub(r"\bNS(?=\b|_)", name, text)

    return ferrule.load_inline(
        named("namespace: NS\n" + textwrap.dedent(manifest)),
        {file: named(text) for file, text in files.items()},
    )
