"""Plain modules, exported and then run with NumPy."""

import collections
import copy
import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

import ferrule
from exported import call, without_torch
from programs import Function
from support import ROOT, raises


def exported(module, folder, *examples):
    ferrule.export(module, folder, [*examples])
    return ferrule.load_model(folder)


def assert_like(got, wanted, tolerance=1e-5):
    torch.testing.assert_close(
        torch.utils._pytree.tree_map_only(numpy.ndarray, torch.from_numpy, got),
        wanted,
        rtol=tolerance,
        atol=tolerance,
    )


def mlp():
    return nn.Sequential(nn.Linear(70, 40), nn.GELU(), nn.LayerNorm(40), nn.Dropout(), nn.Linear(40, 3))


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"weights": name} for name in ("int4", "int8", "bfloat16", "float16")),
        {"weights": "int8", "activations": "int16"},
    ],
    ids=str,
)
def test_each_weight_format_gives_the_accelerated_modules_bits(options, tmp_path):
    fast = ferrule.accelerate(mlp(), **options)
    model = exported(fast, tmp_path, torch.randn(1, 70))
    for rows in (1, 2, 33):
        x = torch.randn(rows, 70)
        assert numpy.array_equal(model(x.numpy()), fast(x))


def test_a_module_that_was_not_accelerated_does_not_change(tmp_path):
    stock = mlp()
    before, state = copy.deepcopy(stock), torch.get_rng_state()
    ferrule.export(stock, tmp_path / "model", torch.zeros(4, 70))
    assert torch.equal(state, torch.get_rng_state()) and stock.training and type(stock[0]) is nn.Linear
    torch.testing.assert_close(stock.state_dict(), before.state_dict())
    x = torch.randn(9, 70)
    assert_like(*without_torch(tmp_path / "model", call("__call__", input=x)), before.eval()(x).detach())


class Nested(nn.Module):
    Pair = collections.namedtuple("Pair", "low high")

    @dataclasses.dataclass
    class Output:
        total: torch.Tensor
        note: str

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(4, 3).T, persistent=False)

    def forward(self, x, more, *rest, scale=1.0, mask=None):
        y = torch.cat([*more.values(), *rest], 1).sum(1, True) * scale + x @ self.table
        y = y if mask is None else y.masked_fill(mask, 0)
        return {
            "same": [y, y, x],
            "pair": self.Pair(y.argmin(1), y > 0),
            "more": self.Output(y.sum(), "é"),
            "no": None,
        }


def test_arguments_and_results_keep_their_forms(tmp_path):
    stock, (x, a, b) = Nested(), torch.randn(3, 2, 3)
    keywords = {"x": x, "more": {"a": a}, "scale": 2.5, "mask": torch.ones(2, 4).bool()}
    model = exported(stock, tmp_path, (x, {"a": x, "b": x}, x), keywords)
    x, a, b = torch.randn(3, 5, 3)
    got, wanted = (
        model(x.numpy(), {"a": a.numpy(), "b": b.tolist()}, b.numpy()[::-1], scale=1.0),
        stock(x, {"a": a, "b": b}, b.flip(0)),
    )
    assert got.pop("no") is None and got["more"].pop("note") == "é" and got["same"][0] is got["same"][1]
    assert_like(
        got, {"same": wanted["same"], "pair": tuple(wanted["pair"]), "more": {"total": wanted["more"].total}}
    )
    mask = torch.rand(5, 4) > 0.5
    got = model(mask=mask.numpy(), scale=2.5, more={"a": a.numpy()}, x=x.numpy())
    assert_like(got["same"], stock(x, {"a": a}, scale=2.5, mask=mask)["same"])
    x, a = x.numpy(), a.numpy()
    for args, kwargs in [
        ((x, {"a": a}), {"scale": 2.0, "mask": mask.numpy()}),
        ((x, {"a": a}), {"scale": 2.5}),
        ((x, {"b": a, "a": a}, a), {}),
        ((x, {"a": a, "b": a}), {}),
    ]:
        with raises("was not exported; the model has forward[", ValueError):
            model(*args, **kwargs)
    with raises("forward got x twice", TypeError):
        model(x, x=x)
    with raises(
        "scale must be an array, a number, a text, None, or lists and dicts of those; got object", TypeError
    ):
        model(x, {"a": a}, scale=object())


def test_a_call_outside_what_was_exported_raises(tmp_path):
    def branches(self, x):
        x = x * 2 if x.shape[0] > 3 else x - 1
        return x + 1 if x.sum() > 0 else x * x

    stock, ones = Function(branches), numpy.ones((9, 2), numpy.float32)
    model = exported(stock, tmp_path, torch.ones(5, 2))
    assert_like(model(ones), stock(torch.ones(9, 2)))
    with raises(
        "forward(args.0: float32[3, 2]) is outside what was exported, which is for calls where args.0.shape[0] >= 4",
        ValueError,
    ):
        model(ones[:3])
    with pytest.raises(ValueError, match=r"the value that test_exported_modules.py:\d+ reads is True"):
        model(-ones)
    for bad, words in (
        (ones[0], "float32 of rank 2, got float32[2]"),
        (ones.astype(float), "got float64[9, 2]"),
        (ones[:0], "must not be empty"),
    ):
        with raises(words, ValueError):
            model(bad)
    with raises("in this machine's byte order, got >f4", TypeError):
        model(ones.astype(">f4"))
    model = exported(
        stock, tmp_path, *(torch.full((rows, 2), value) for rows in (2, 5) for value in (-3.0, 3.0))
    )
    for x in (torch.randn(rows, 6) + shift for rows in (1, 3, 4, 8) for shift in (-4, 4)):
        assert_like(model(x.numpy()), stock(x))


def test_indices_are_checked_and_never_rounded(tmp_path):
    stock = nn.Embedding(5, 2).requires_grad_(False)
    model = exported(stock, tmp_path, torch.tensor([1, 2]))
    assert_like(model([4, 0, 1]), stock(torch.tensor([4, 0, 1])))
    for bad, words in (([5], "0 <= ids < N"), ([-1], "0 <= ids < N"), ([1.5], "got float64[1]")):
        with raises(words, ValueError):
            model(bad)


def test_bfloat16_comes_and_goes_as_float32(tmp_path):
    fast = ferrule.accelerate(mlp().bfloat16())
    model, x = exported(fast, tmp_path, torch.randn(2, 70).bfloat16()), torch.randn(7, 70).bfloat16()
    assert_like(model(x.float().numpy()), fast(x).float(), 0.02)


def count_calls(self, x):
    self.calls += 1
    return x * 2


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda self, x: (x * 2).sort().values + 1, "only PyTorch can run its sort, at HERE"),
        (lambda self, x: x[x > 0], "only PyTorch can run its getitem, at HERE"),
        (lambda self, x: x * x.max().item(), "only PyTorch can run its item, at HERE"),
        (lambda self, x: x.numpy().sum() + x, "it calls numpy, at HERE"),
        (lambda self, x: x.add_(1), "it writes an argument, a parameter or a buffer, at HERE"),
        (lambda self, x: self.conv(x[None, ..., None, None]), "only PyTorch can run its conv3d, at HERE"),
        (lambda self, x: x + torch.rand(3), "it draws random numbers"),
        (lambda self, x: 3, "it gives no tensor"),
        (lambda self, x: (x, slice(2)), "its result has a slice"),
        (count_calls, "it changes"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_writes_nothing(function, words, tmp_path):
    words = words.replace("HERE", f"{__file__}:{function.__code__.co_firstlineno}")
    with raises(f"export: Function cannot be exported, since {words}", ValueError):
        ferrule.export(
            Function(function, calls=0, conv=nn.Conv3d(2, 2, 1)), tmp_path / "model", [torch.ones(2, 3)]
        )
    assert not [*tmp_path.iterdir()]


def test_bad_arguments(tmp_path):
    for examples, words, kind in (
        (None, "needs examples", ValueError),
        ([], "examples must have a batch", ValueError),
        (
            ["text"],
            "examples[0] must be a tensor, a tuple of arguments or a dict of keywords, got str",
            TypeError,
        ),
        ([torch.ones(2, 3)], "linear", RuntimeError),
    ):
        with raises(words, kind):
            ferrule.export(mlp(), tmp_path / "model", examples)
    (tmp_path / "notes").write_text("mine")
    with raises("must be a new folder, an empty one or an earlier result", ValueError):
        ferrule.export(mlp(), tmp_path, [torch.ones(2, 70)])
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_a_failed_export_leaves_the_earlier_one_and_a_loaded_model_outlives_its_folder(tmp_path):
    first, second, x = mlp().eval(), mlp().eval(), torch.randn(2, 70)
    model = exported(first, tmp_path, x)
    with raises("cannot be exported", ValueError):
        ferrule.export(nn.RNN(70, 2), tmp_path, [x])
    assert_like(ferrule.load_model(tmp_path)(x.numpy()), first(x).detach())
    assert_like(exported(second, tmp_path, x)(x.numpy()), second(x).detach())
    result = model(x.numpy())
    del model
    assert_like(result, first(x).detach())


def test_threads_share_a_model(tmp_path):
    stock = mlp().eval().requires_grad_(False)
    model, inputs = (
        exported(stock, tmp_path, torch.randn(2, 70)),
        [torch.randn(1 + n % 90, 70) for n in range(300)],
    )
    with ThreadPoolExecutor(4) as pool:
        assert_like([*pool.map(model, (x.numpy() for x in inputs))], [*map(stock, inputs)])


def test_a_users_operators_go_along_and_load_only_when_asked(demo, tmp_path):
    planned = ferrule.load(ROOT / "tests/planned")
    stock = Function(
        lambda self, x: planned.ramp(demo.scale_rows(x, self.w), x.shape[0])[0],
        w=nn.Parameter(torch.randn(3)),
    )
    ferrule.export(stock, tmp_path / "first", [torch.randn(2, 3)])
    folder, x = shutil.copytree(tmp_path / "first", tmp_path / "moved here"), torch.randn(5, 3)
    wanted = (x * stock.w).detach() + 5 + torch.arange(3)
    assert_like(*without_torch(folder, call("__call__", x), trust_libraries=True), wanted)
    with pytest.raises(
        ValueError, match="a library is missing: the model needs demo, .* trust_libraries=True"
    ):
        ferrule.load_model(folder)
    assert "moved here" not in (ROOT / "/proc/self/maps").read_text()
    (library,) = folder.glob("libraries/demo-*/*.so")
    library.write_bytes(library.read_bytes()[:-1])
    with raises("libdemo_ops.so is truncated or damaged", ValueError):
        ferrule.load_model(folder, trust_libraries=True)
    ferrule.export(mlp(), folder, [torch.randn(2, 70)])
    assert not [*folder.rglob("*.so")]


def flip_byte(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("programs.ferrule", lambda data: data[:-8], "the image is truncated"),
        ("programs.ferrule", lambda data: data[:20], "the image is truncated"),
        ("programs.ferrule", lambda data: b"", "the image is truncated"),
        ("programs.ferrule", flip_byte, "the image is damaged: it does not match its checksum"),
        ("programs.ferrule", lambda data: data + b"\n", "the image is damaged"),
        ("programs.ferrule", lambda data: data[:8] + b"\2" + data[9:], "too new: it has version 2"),
        ("programs.ferrule", lambda data: b"version https://git-lfs", "not an image"),
        ("programs.ferrule", None, "is not an exported model, since programs.ferrule is missing"),
        ("model.safetensors", lambda data: data[:-2000], "model.safetensors is truncated"),
        ("model.safetensors", flip_byte, "model.safetensors is damaged"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("ferrule.json", lambda data: data[:-9], "ferrule.json is truncated or damaged"),
        ("ferrule.json", lambda data: b'{"version": 1}', "ferrule.json is damaged"),
        ("ferrule.json", lambda data: json.dumps(json.loads(data) | {"version": 2}).encode(), "too new"),
        ("ferrule.json", None, "ferrule.json is missing"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(name, change, words, tmp_path):
    ferrule.export(nn.Linear(70, 40), tmp_path, [torch.randn(2, 70)])
    path = tmp_path / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with raises(words, ValueError):
        ferrule.load_model(tmp_path)


def test_an_arguments_dtype_and_container_are_part_of_the_call(tmp_path):
    x = torch.arange(6.0).view(2, 3)
    model = exported(Function(lambda self, x, k: x[k]), tmp_path, (x, torch.tensor([0, 1])))
    for bad, words in (([True, False], "got bool[2]"), (numpy.array([0, 1], numpy.int16), "got int16[2]")):
        with raises(words, ValueError):
            model(x.numpy(), bad)
    ferrule.export(Function(lambda self, x, k: x[k] + 1), tmp_path, (x, (0, 1)))
    assert ferrule.load_model(tmp_path)(x.numpy(), (0, 1)) == 2
    with raises("was not exported", ValueError):
        ferrule.load_model(tmp_path)(x.numpy(), [0, 1])
    stock = Function(lambda self, p: p[0] + p[1] if isinstance(p, list) else p[0] - p[1])
    model = exported(stock, tmp_path, ([x, x + 1],), ((x, x + 1),))
    assert_like([model(kind([x.numpy(), x.numpy()])) for kind in (list, tuple)], [x * 2, x * 0])


def test_a_branch_on_identity_is_refused(tmp_path):
    with raises("depends on whether args.0 and args.1 are one tensor", ValueError):
        ferrule.export(
            Function(lambda self, q, k: q * 2 if q is k else q + k * 3), tmp_path, (*torch.randn(2, 3),)
        )


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.factor = nn.Sequential(nn.Linear(3, 3)), lambda: 2 if self.training else 3

    def forward(self, x):
        y = self.body(x) * self.factor()
        return y if self.training else y.softmax(-1)


@pytest.mark.parametrize("is_partly_accelerated", [False, True])
def test_a_module_in_training_is_exported_as_in_evaluation(is_partly_accelerated, tmp_path):
    stock, x = Scores(), torch.randn(2, 3)
    stock.body = ferrule.accelerate(stock.body) if is_partly_accelerated else stock.body
    model = exported(stock, tmp_path, x)
    assert stock.training
    assert_like(model(x.numpy()), stock.eval()(x).detach())


def test_a_weight_that_is_used_outside_its_layer(tmp_path):
    stock, x = Function(lambda self, x: x @ self.own.weight.T, own=nn.Linear(3, 3)), torch.randn(2, 3)
    assert_like(exported(stock, tmp_path, x)(x.numpy()), stock(x))
