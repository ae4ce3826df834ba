"""`ferrulec --schemas` against PyTorch's own parser and printer."""

import json
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from support import ROOT, ferrulec, run

NATIVE_FUNCTIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
OTHERS = sorted((ROOT.parent / "shared/manifests").glob("*/*.yaml"))
MANIFESTS = pytest.mark.parametrize("path", [NATIVE_FUNCTIONS, *OTHERS], ids=lambda path: path.name)


def schemas_in(path):
    document = yaml.safe_load(path.read_text())
    entries = (
        document if isinstance(document, list) else document["custom"] + document.get("custom_autograd", [])
    )
    return [entry["func"] for entry in entries if "(" in entry.get("func", "")]


def agree(path, schemas):
    for printed, schema in zip(ferrulec(path, "--schemas").stdout.splitlines(), schemas, strict=True):
        if "Dimname" not in schema:  # a type that PyTorch itself no longer parses
            assert printed == str(torch._C.parse_schema(schema))


@MANIFESTS
def test_every_schema_prints_as_in_pytorch(path):
    agree(path, schemas_in(path))


@MANIFESTS
def test_what_is_generated_compiles(path, tmp_path):
    ferrulec(path, "-o", tmp_path, "--namespace", "other")
    run(
        "cc",
        "-fsyntax-only",
        "-Werror",
        "-fno-builtin",
        f"-I{ferrule.include_path()}",
        tmp_path / "other_glue.c",
        "-include",
        tmp_path / "other_calls.h",
    )
    compile((tmp_path / "__init__.py").read_text(), "generated", "exec")
    declared = {schema.partition("(")[0].rpartition("::")[2] for schema in schemas_in(path)}
    built = {
        op["name"].partition("::")[2] for op in json.loads((tmp_path / "library.json").read_text())["ops"]
    }
    assert built <= declared and len(built) >= len(declared) // 2


def test_the_corners_of_the_grammar(tmp_path):
    schemas = [
        "a::f.o(Tensor! a, Tensor!? b, Tensor(a -> *) d, Tensor(a!)[] e, Tensor[](b!) f, Tensor?[] h, Tensor(*) i) -> Tensor(a)[]",
        "f(float a=1, float b=1e-5, float d=-2., Scalar e=1e10, float g=-0.0, float[] h=[1,2.5], float? w=1, float x=1e300) -> ()",
        "f(int[2] j=[1,1], int[2] k=3, SymInt[2] l=3, int[2]? n=None, int[2]? o=1, int[1] q=-1, int[] r=[], bool[2] i=[True,True]) -> ()",
        """f(str a='x"y', str b="a\\nb'\\\\", ScalarType d=long, Layout l=strided, Device v='cpu', int r=Mean) -> (Tensor a)""",
        "f(Dict(str, Tensor) a, (int, float) b, Future(Tensor) c, ...) -> ((int, int))",
        "f(  *,int  a = -9223372036854775808 ,\tint[][] b)->...",
    ]
    (tmp_path / "ops.yaml").write_text(json.dumps([{"func": schema} for schema in schemas]))
    agree(tmp_path / "ops.yaml", schemas)


TYPES = st.one_of(
    st.builds(
        "{}{}".format,
        st.sampled_from(["Tensor", "Tensor(a)", "Tensor(b!)", "Tensor!", "int", "SymInt", "str", "Scalar"]),
        st.sampled_from(["", "?", "[]", "?[]", "[]?"]),
    ).map(lambda kind: (kind, "")),
    st.integers(-(2**63) + 1, 2**63 - 1).map(lambda n: ("int", f"={n}")),
    st.floats(allow_nan=False, allow_infinity=False, allow_subnormal=False).map(
        lambda x: ("float", f"={x!r}")
    ),
    st.lists(st.integers(0, 1), max_size=3).map(lambda items: ("int[]", f"={items}")),
)


@given(st.lists(st.lists(TYPES, max_size=5), min_size=1, max_size=8))
def test_drawn_schemas(tmp_path_factory, signatures):
    schemas = [
        "f("
        + ", ".join(
            ["*"] * bool(types) + [f"{kind} x{i}{default}" for i, (kind, default) in enumerate(types)]
        )
        + ") -> ()"
        for types in signatures
    ]
    path = tmp_path_factory.getbasetemp() / "drawn.yaml"
    path.write_text(json.dumps([{"func": schema} for schema in schemas]))
    agree(path, schemas)
