"""Each bad manifest marks the place of its error with a ^, which is taken out before compiling."""

import os
import re
import textwrap

import pytest

from support import MANIFEST, ROOT, ferrulec

F = "func: f(Tensor x, int n, float a, Tensor? y=None) -> Tensor\n"
X = F + "tensors:\n  x: float32[N]\n"

ENTRIES = [
    ("func: f(^Tensr x) -> ()", "unknown type `Tensr`; did you mean `Tensor`?"),
    ("func: f(Tensor x ^int n) -> ()", "expected `,` or `)`, found `int`"),
    ('func: "f(Tensor x, ^complex z) -> ()"', "cannot carry `complex` to a C kernel; use `Scalar`"),
    ("func: >-\n  f(Tensor x,\n  ^Generator[] g) -> ()", "use one `Generator?` argument"),
    ("func: f(^SymBool b) -> ()", "use `bool`"),
    ("func: f(^Tensor[][] t) -> ()", "use a flat `Tensor[]`"),
    ("func: f(int ^register) -> ()", "`register` is reserved in C"),
    ("func: f(int ^lambda) -> ()", "`lambda` is reserved in Python"),
    ("func: f(int ^new) -> ()\ndispatch: {CUDA: k}", "`new` is reserved in CUDA C++"),
    ("func: ^class(int a) -> ()", "`class` is reserved in Python"),
    ("func: f(int a, int ^a) -> ()", "`a` is already a name"),
    ("func: f(int a=1, int ^b) -> ()", "follows an argument with a default"),
    ("func: f(int a=^1.5) -> ()", "not a default that `int` can have"),
    ("func: f(int[2] a=^[1, 2, 3]) -> ()", "has 2 elements, and its default 3"),
    ("func: f(str s=^'é') -> ()", "not ASCII"),
    ("func: f(int a=^99999999999999999999) -> ()", "does not fit in 64 bits"),
    ("func: f(Tensor x) -> ^Tensor(a!)", "no argument is in this result's alias set"),
    ("func: f(Tensor x) ^→ Tensor", "only ASCII"),
    ("func: f(int? a, bool ^has_a) -> ()", "needs the name `has_a`"),
    ("^fnuc: f() -> ()", "needs a `func` key with its schema, not `fnuc`"),
    (F + "^dispach: {CPU: k}", "unknown key `dispach`; did you mean `dispatch`?"),
    (F + "dispatch: {^cpu: k}", "did you mean `CPU`?"),
    (F + "dispatch: {CPU: k^; system(1)}", "unexpected character `;`"),
    (F + "dispatch: {CPU: ^int}", "reserved in C"),
    (F + "doc: a\n^doc: b", "`doc` is repeated"),
    (F + "tags: [^pointwize]", "did you mean `pointwise`?"),
    (F + "reference: ^scale", "names a file and a function"),
    (F + "out: ^true", "needs every result to be a new tensor"),
    (X + "vmap: ^one_call", "start with the same run of dimensions"),
    (F + "numbers: [x, ^n]", "`n` is not a tensor argument that is only read"),
    (F + "output_differentiability: ^[true, false]", "for each of the 1 results"),
    (F + "output_differentiability: {^x: false}", "`x` is not an output of `f`"),
    (F + "backward: {x: grad}\noutput_differentiability: ^[false]", "but a formula names `grad`"),
    (F + "inline: ^true", "needs a `reference`"),
    (F + "tensors:\n  ^xx: float32[N]", "`xx` is not an argument or result of `f`; did you mean `x`?"),
    (F + "tensors:\n  x, ^n: float32[N]", "`n` is not a tensor"),
    (X + "  return: float32[N, ^Width]", "`Width` is not bound"),
    (X + "  return: ^flaot32[N]", "did you mean `float32`?"),
    (X + "  return: float32[^_]", "this size must be known"),
    (X + "  y: float32[N] ^dense_lsat", "did you mean `dense_last`?"),
    (X + "  y: float32[*A, ^*B]", "only one list"),
    (X + "  y: float32[N, 2] | ^float32[3]", "only by merged dimensions or 1s"),
    (X + "  y: float32[N, 1] | ^float32[1, N]", "must differ in rank"),
    (X + "  y: float32[*A, M @ ^a, *B]", "`a` is not an integer argument"),
    (
        "func: f(Tensor(a!) x) -> ()\ntensors:\n  x: ^any[*_] as float32[2]",
        "is written, so it cannot be converted",
    ),
    (X + "types: {^T: [float32, int8]}", "nothing chooses it"),
    (X + "require: [^N]", "expected a truth value, found an integer"),
    (X + "require: [^a + 1 > 0]", "floats can only be compared"),
    (X + "require: [N ^/ 2 > 0]", "divide them with `//`"),
    (X + "require: [N ^= 2]", "equality is written `==`"),
    (X + "require: [x.shape ^!= x.shape]", "ambiguous"),
    (X + "require: [^n is None]", "never None"),
    (X + "require: [^abs(n) > 0]", "unknown function `abs`"),
    (X + "require: [n in (1, 2^)]", "YAML splits text at each comma"),
    (X + "require:\n  - ^! n > 0", "YAML reads ! as a tag"),
    (X + "require: ^!!seq [n > 0]", "YAML reads ! as a tag"),
    (X + "require:\n  - ^[1, 2]", "YAML reads this as a list"),
    (X + "let:\n  p: q + 1\n  q: ^p", "depends on itself"),
    (X + "let:\n  p: ^x + 1", "only `require` can read the elements"),
    (X + "backward: {^z: grad}", "`z` is not an argument of `f`"),
    (X + "backward: {^n: grad}", "has no gradient"),
    (X + "backward:\n  x: grad * ^wieght", "the formula names `wieght`"),
    (X + "backward:\n  x: grad^; import os", "unexpected character `;`"),
    (X + "backward:\n  x: grad^) + (1", "expected the end"),
    (X + "backward:\n  x: ^__import__('os')", "a formula is one Python expression"),
    (X + "backward: ^reference", "no `reference` to differentiate"),
    (X + "tags: nondeterministic_seeded\nreference: r.py:f\nbackward: ^reference", "other random numbers"),
    (X + "samples: [{^M: 3}]", "not a name that a sample can set"),
    (X + "ranges: {x: ^[2, 1]}", "cannot be empty"),
    (F + "tensors: {x: float32^[N, M]}", "write it in block style"),
    (F + "tensors:\n  x: float32[" + "(" * 32 + "^((N" + ")" * 34 + "]", "deeper than the limit of 32"),
]


def errors_of(tmp_path, text, *options):
    path = tmp_path / "ops.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    done = ferrulec("ops.yaml", *(options or ["-o", "out"]), check=False, cwd=tmp_path)
    assert done.returncode == 1 and not (tmp_path / "out").exists()
    return done.stderr


@pytest.mark.parametrize(("entry", "words"), ENTRIES, ids=[words[:40] for _, words in ENTRIES])
def test_an_error_has_its_place_line_and_caret(tmp_path, entry, words):
    marked = "namespace: t\nops:\n  - " + textwrap.indent(entry, "    ").lstrip() + "\n"
    above = marked[: marked.index("^")].split("\n")
    number, column, text = len(above), len(above[-1]), marked.replace("^", "")
    lines = errors_of(tmp_path, text).splitlines()
    found = [
        i
        for i, line in enumerate(lines)
        if line.startswith(f"ops.yaml:{number}:{column + 1}: error: ") and words in line
    ]
    assert found, "\n".join(lines)
    assert lines[found[0] + 1 : found[0] + 3] == [
        "  " + text.split("\n")[number - 1],
        "  " + " " * column + "^",
    ]


def test_all_errors_come_in_one_run_in_order(tmp_path):
    text = """\
        namespace: t
        sorces: [a.c]
        ops:
          - func: f(Tensor x) -> Tensor
            backward: {y: grad}
            tensors:
              return: float32[M]
          - func: g(Tensor
          - func: f(Tensor x) -> ()
          - func: h(int for) -> ()
        """
    assert re.findall(
        r"ops.yaml:(\d+):\d+: error", errors_of(tmp_path, textwrap.dedent(text), "--check")
    ) == ["2", "5", "7", "8", "9", "10"]


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 8)}]\n" for i in range(20)
)
FILES = {
    "is empty": "# nothing\n",
    "has no namespace": "ops:\n  - func: f() -> ()\n",
    "already declared, at ops.yaml:3": "namespace: t\nops:\n  - func: f() -> ()\n  - func: f(int a) -> ()\n",
    "would both be `t_f_a` in C": "namespace: t\nops:\n  - func: f.a() -> ()\n  - func: f_a() -> ()\n",
    "this line has a tab": "namespace: t\nops:\n\t- func: f() -> ()\n",
    "is UTF-16; save it as UTF-8": MANIFEST.encode("utf-16"),
    "a manifest is UTF-8 text": (MANIFEST + "    doc: café au lait\n").encode("latin-1"),
    "this is a second": MANIFEST + "---\n" + MANIFEST,
    "already part of this library": "include: [ops.yaml]\n",
    "cannot read missing.yaml": "include: [missing.yaml]\n",
    "not a regular file": "include: [/dev/zero]\n",
    "larger than the limit of 16 MiB": "#" * (17 << 20),
    "nesting is deeper than the limit": "ops: " + "[" * 100000,
    "with its aliases expanded": BOMB,
    "at most 20000 operators": "namespace: t\nops:\n"
    + "".join(f"  - func: f{i}() -> ()\n" for i in range(20002)),
    "at most 512 terms": "namespace: t\nops:\n  - func: f(int n) -> ()\n    require: ["
    + "n+" * 600
    + "n>0]\n",
    "at most 64 arguments": "namespace: t\nops:\n  - func: f("
    + ", ".join(f"int a{i}" for i in range(65))
    + ") -> ()\n",
}


@pytest.mark.parametrize("words", FILES)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, words):
    assert words in errors_of(tmp_path, FILES[words])


def generated(folder, text):
    folder.mkdir()
    (folder / "ops.yaml").write_bytes(text.encode())
    ferrulec(folder / "ops.yaml", "-o", folder / "out")
    return [(folder / "out" / name).read_text() for name in ("NS.h", "NS_glue.c")]


@pytest.mark.parametrize(
    "variant",
    [
        MANIFEST.replace("\n", "\r\n"),
        "\ufeff" + MANIFEST,
        MANIFEST.replace("\n", "  \n"),
        MANIFEST.replace(": ", ":\t"),
        "---\n" + MANIFEST.rstrip() + " # the end\n...\n",
        MANIFEST.replace("scale(Tensor x) -> Tensor", "'scale( Tensor  x )->Tensor'").replace(
            "float32[N]", '"float32[N]"'
        ),
        MANIFEST.replace("scale(Tensor x) -> Tensor", ">\n      scale(Tensor x)\n      -> Tensor"),
        MANIFEST.replace("[kernel.c]", "kernel.c"),
    ],
    ids=["crlf", "bom", "trailing", "tabs", "markers", "quoted", "folded", "scalar"],
)
def test_however_it_is_saved_it_means_the_same(tmp_path, variant):
    assert generated(tmp_path / "with späces", variant) == generated(tmp_path / "plain", MANIFEST)


def test_generated_files_match_the_golden_ones(tmp_path):
    """UPDATE_GOLDEN=1 rewrites them."""
    ferrulec(ROOT / "examples/scale_rows/ops.yaml", "-o", tmp_path)
    for name in ("demo.h", "demo_glue.c", "__init__.py"):
        golden = ROOT / "tests/golden" / f"{name}.txt"
        if os.environ.get("UPDATE_GOLDEN"):
            golden.write_text((tmp_path / name).read_text())
        assert (tmp_path / name).read_text() == golden.read_text()


def test_it_does_not_overwrite_an_authors_file(tmp_path):
    (tmp_path / "__init__.py").write_text("mine = 1\n")
    done = ferrulec(ROOT / "examples/scale_rows/ops.yaml", "-o", tmp_path, check=False)
    assert "will not be overwritten" in done.stderr and [path.name for path in tmp_path.iterdir()] == [
        "__init__.py"
    ]


def test_bad_usage():
    done = ferrulec("ops.yaml", check=False)
    assert done.returncode == 2 and "give one of -o, --check, --schemas and --stub" in done.stderr
