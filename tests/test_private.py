"""What Ferrule assumes of each private name of PyTorch. Look here first when a new release breaks something."""

import ast
import itertools
import re
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from ferrule import _private
from support import ROOT, GraphLog, compiled, python

_numbers = itertools.count()
_libraries = []


def define(schema="op(Tensor x) -> Tensor", kernel=lambda x: x + 1, fake=torch.empty_like):
    """An operator that Ferrule knows nothing of, and its library."""
    library = torch.library.Library(f"private{next(_numbers)}", "FRAGMENT")
    _libraries.append(library)
    library.define(schema)
    library.impl("op", kernel, "CPU")
    if fake:
        torch.library.register_fake(f"{library.ns}::op", fake, lib=library)
    return getattr(torch.ops, library.ns).op.default, library


def test_every_name_has_a_test_here():
    names = set()
    for node in ast.parse(Path(_private.__file__).read_text()).body:
        targets = [*getattr(node, "targets", []), getattr(node, "target", node)]
        names |= {getattr(target, "id", getattr(target, "name", "_")) for target in targets}
    tested = set(re.findall(r"_private\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if not name.startswith("_")} - tested == set()


def test_no_other_file_uses_a_private_name():
    private = re.compile(
        r"\btorch(?!\.ops\._ferrule)(\.\w+)*(\.| import )_[a-zA-Z]|\._(op|schema|base|version)\b"
    )
    files = [path for folder in ("python", "ops", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in files if private.search(path.read_text())] == ["_private.py"]


def test_schemas():
    op, _ = define("op(Tensor x, *, int n=1) -> Tensor")
    assert isinstance(op, _private.OpOverload)
    assert _private.schema_of(op) == _private.parse_schema(f"{op.name()}(Tensor x, *, int n=1) -> Tensor")
    x = torch.ones(1)
    assert _private.accepts(op, (x,), {"n": 2})
    assert not _private.accepts(op, (x, 2), {}) and not _private.accepts(op, ("text",), {})


def test_finding_an_overload_that_came_later():
    op, library = define()
    assert _private.find_operator(op.name()) is op is _private.find_operator(f"{op.name()}.default")
    assert _private.find_operator(f"{op.name()}.later") is None
    library.define("op.later(int n) -> int")
    assert _private.find_operator(f"{op.name()}.later").name() == f"{op.name()}.later"


def test_kernels_and_their_removal():
    op, library = define(fake=None)
    assert _private.has_kernel(op.name(), "CPU") and not _private.has_fake(op)
    torch.library.register_fake(op, torch.empty_like, lib=library)
    assert _private.has_fake(op)
    extra = torch.library.Library(library.ns, "IMPL")
    for key in _private.WATCHING_KEYS:
        if key != "Meta":
            assert not _private.has_kernel(op.name(), key)
            extra.impl("op", torch.neg, key)
            assert _private.has_kernel(op.name(), key)
    _private.unregister(extra)
    assert not _private.has_kernel(op.name(), "Python") and op(torch.ones(1)).item() == 2


def test_every_call_goes_through_the_entry_point():
    op, _ = define()
    for owner in (op, op.overloadpacket):
        original = _private.entry_point(owner)
        _private.set_entry_point(owner, lambda x, original=original: -original(x))
        assert owner(torch.ones(1)).item() == -2


def test_a_boxed_call():
    op, _ = define()
    call = _private.boxed_call(op)
    assert call(torch.ones(1)).item() == 2
    with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor'"):
        call("text")


def test_what_watches_a_call():
    plain, learned = torch.ones(1), torch.ones(1, requires_grad=True)
    assert not _private.watched(plain, None) and not _private.watched() and _private.watched(plain, learned)
    assert _private.needs_grad((), {"x": [learned]}) and not _private.needs_grad((plain, 2), {})
    with torch.no_grad():
        assert not _private.watched(learned) and not _private.needs_grad((learned,), {})
    with torch.device("cpu"):
        assert _private.watched()
    with forward_ad.dual_level():
        assert _private.in_dual_level() and _private.watched(plain)
    assert not _private.in_dual_level() and not _private.transforms_active()
    assert torch.vmap(lambda x: x * _private.transforms_active())(plain).item() == 1


def test_a_call_below_autograd_records_nothing():
    op, library = define()

    def autograd(keys, x):
        return _private.call_below_autograd(op, keys, (x,), {})

    library.impl("op", autograd, "Autograd", with_keyset=True)
    result = op(torch.ones(1, requires_grad=True))
    assert result.item() == 2 and not result.requires_grad


def test_views_and_versions():
    x = torch.ones(2, 2, requires_grad=True).clone()
    assert _private.view_base(x[0]) is x and _private.view_base(x) is None
    assert _private.shares_storage(x[0], x[1]) and not _private.shares_storage(x, x.clone())
    assert _private.is_ordinary_view(x[0]) and not _private.is_ordinary_view(x.unbind()[0])
    assert _private.version(x) == 0 and _private.version(x.add_(1)) == 1
    with torch.inference_mode():
        assert _private.version(torch.ones(1)) == 0


def test_autocast_off():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with _private.autocast_off():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_symbolic_numbers():
    with _private.fake_tensor_mode() as mode:
        count = torch.empty(4).nonzero().shape[0]
        assert _private.hint(count) is None
        _private.assume(count > 2)
        assert count > 1
    size = mode.from_tensor(torch.empty(7), static_shapes=False).shape[0]
    assert isinstance(size, torch.SymInt) and _private.hint(size * 2) == 14 and _private.hint(3) == 3
    assert not mode.shape_env.guards


def test_equal_calls_are_not_merged_or_dropped():
    calls = itertools.count()
    op, _ = define(kernel=lambda x: x + next(calls))
    _private.keep_every_call(op)

    def program(x, weight):
        op(x)
        return torch.cat([op(x), op(x)]) * weight

    function = compiled(program, "aot_eager_decomp_partition")
    assert function(torch.zeros(1), torch.ones(2, requires_grad=True)).tolist() == [1, 2]


def test_resetting_dynamo():
    log = GraphLog()
    function = compiled(lambda x: x + 1, log)
    for _ in range(2):
        function(torch.ones(2))
        _private.reset_dynamo()
    assert len(log.graphs) == 2


@pytest.mark.parametrize("in_export", [False, True])
def test_tracing_another_function_in_an_operators_place(in_export):
    op, library = define()
    _private.functionalize_as(op, torch.neg, library, in_export)

    class Module(torch.nn.Module):
        def forward(self, x):
            return op(x)

    x = torch.ones(1)
    assert make_fx(op)(x)(x).item() == 2 and compiled(Module(), "aot_eager")(x).item() == -1
    exported = torch.export.export(Module(), (x,)).run_decompositions().module()
    assert exported(x).item() == (-1 if in_export else 2)


# These graphs hold only calls, so Inductor has no C++ to compile.


def test_inductors_decompositions():
    (op, _), (other, _) = define(), define(kernel=torch.neg)
    for function, wanted in ((None, 2), (lambda x: other(x), -1), (None, 2)):
        _private.set_inductor_decomposition(op, function)
        with torch.compiler.config.patch(force_disable_caches=True):
            assert compiled(lambda x: op(x))(torch.ones(1)).item() == wanted


def test_inductors_lowerings():
    op, _ = define(fake=lambda x: x.new_empty(1, *x.shape))
    _private.lower_in_inductor(op, lambda table, x: table[torch.ops.aten.unsqueeze.default](x, 0))
    assert compiled(lambda x: op(x))(torch.ones(2)).tolist() == [[1, 1]]
    assert op in sys.modules[_private.INDUCTOR].lowerings


@pytest.mark.parametrize("layer", [0, 1])
def test_storage_offsets_survive_inductor(layer):
    """Importing Inductor has called _private.keep_storage_offsets and _private.rebase_input_views."""

    def fill(x):
        x.fill_(1)

    op, _ = define("op(Tensor(a!) x) -> ()", fill, lambda x: None)
    x = torch.zeros(3, 2, 4)
    compiled(lambda t: op(t[1]))(x[layer])
    assert x.sum(2).nonzero().tolist() == [[layer, 1]]


def test_inductor_is_steered_to_out_overloads(zoo):
    """Importing Inductor has called _private.steer_out_variants."""
    x = torch.randn(6)
    result, (code,) = run_and_get_code(compiled(lambda t: zoo.mul(zoo.mul(t, t), t)), x)
    assert torch.equal(result, x * x * x)
    assert code.count("zoo.mul.out(") == (2 if _private.SWAPS_OUTS else 0)
    assert _private.SWAPS_OUTS or not "2.13" <= torch.__version__ < "2.17"


def test_the_parts_of_a_module():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    children, parameters, buffers = _private.module_tables(module[0])
    assert not children and "weight" in parameters and "running_mean" in buffers
    assert _private.module_tables(module)[0] == {"0": module[0]}
    after, before = _private.forward_hooks(module)
    module.register_forward_hook(print), module.register_forward_pre_hook(repr)
    assert [*after.values(), *before.values()] == [print, repr]
    home = torch.nn.modules.module
    for register in (home.register_module_forward_hook, home.register_module_forward_pre_hook):
        assert not _private.every_module_is_hooked()
        with register(print):
            assert _private.every_module_is_hooked()


def test_a_parents_conversion_is_intercepted():
    module, seen = torch.nn.Sequential(torch.nn.Linear(1, 1)), []
    _private.intercept_conversions(module[0], lambda convert: seen.append(convert(torch.ones(1)).dtype))
    module.half().to(torch.float64)
    assert seen == [torch.float16, torch.float64] and module[0].weight.dtype == torch.float32


def test_a_tensor_without_data():
    class Seven(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            return torch.tensor(7)

    tensor = _private.tensor_without_data(Seven, torch.empty(2, 3, dtype=torch.int8, device="meta").T)
    assert type(tensor) is Seven and tensor.is_cpu and tensor.dtype == torch.int8
    assert tensor.shape == (3, 2) and tensor.stride() == (1, 3) and tensor.sum().item() == 7


def test_a_tensor_without_data_sends_every_use_to_its_class():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(7)

    hollow = _private.tensor_without_data(Hollow, torch.empty(2, 3, dtype=torch.float16, device="meta").T)
    assert (hollow.shape, hollow.stride(), hollow.dtype, hollow.is_cpu) == (
        (3, 2),
        (1, 3),
        torch.float16,
        True,
    )
    assert hollow.sum().item() == 7


def test_a_kernel_is_called_by_its_key():
    op, library = define()
    library.impl("op", lambda x: x + 2, "CUDA")
    assert [_private.call_kernel(op, key, [torch.zeros(1)]).item() for key in ("CPU", "CUDA")] == [1, 2]


def test_each_autocast_key_belongs_to_its_device():
    for key, device in _private.AUTOCAST_DEVICES.items():
        assert torch._C._dispatch_key_for_device(device) == key and hasattr(
            torch._C.DispatchKey, f"Autocast{key}"
        )


def test_an_untracked_view_has_no_base():
    with _private.untracked():
        assert torch.ones(2).view(1, 2)._base is None


def test_starting_a_back_end_names_its_device():
    program = "import torch; from ferrule import _private; _private.start_private_use_backend('npu'); print(torch.device('privateuseone'))"
    assert python(program).stdout == "npu\n"
