import os
from pathlib import Path

import numpy as np

from support import ROOT

EXAMPLE, HOSTED, ZOO = ROOT / "examples/rms_norm", ROOT / "tests/hosts/library", ROOT / "tests/zoo"
# `.ci/run` fetches ONNX Runtime's header, which its wheel lacks.
ORT_HEADERS = Path(
    os.environ.get("FERRULE_TEST_ORT", ROOT / "build/onnxruntime"), "include/onnxruntime/core/session"
)

# The arguments of `describe` after x, and the text that its kernel must make of them.
DESCRIBED = (
    ([True, -(2**63), 2.5, 1e300, float("-inf"), 1 - 2j], 'a "b", \\ %0] é', (4, -5), 1 / 3, False),
    "bool 1 1 0; int64 -9223372036854775808 -9.2233720368547758e+18 0; float64 2 2.5 0; "
    "float64 0 1.0000000000000001e+300 0; float64 0 -inf 0; complex128 1 1 -2; "
    '<a "b", \\ %0] é> 4 -5 0.33333333333333331 0 float16',
)


def text_of(array):
    return bytes(np.asarray(array)).rstrip(b"\0").decode()


def rms_norm(x, weight, eps=1e-6):
    """In float64."""
    x = np.asarray(x, np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * np.asarray(weight, np.float64)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def close(got, wanted, tolerance=1e-5):
    assert got.shape == np.shape(wanted)
    np.testing.assert_allclose(
        np.asarray(got).astype(np.result_type(wanted, np.float64)), wanted, tolerance, tolerance
    )


def thread_names(ids):
    return {Path(f"/proc/self/task/{number}/comm").read_text().strip() for number in ids}


CORNERS = ROOT / "tests/hosts/corners"
