"""What Ferrule assumes of each private name of PyTorch. Look here first when a new release breaks something."""

import itertools
import re
import sys

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from ferrule._torch import inductor, private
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


def test_no_other_file_uses_a_private_name():
    private = re.compile(
        r"\btorch(?!\.ops\._ferrule)(\.\w+)*(\.| import )_[a-zA-Z]|\._(op|schema|base|version)\b"
    )
    files = [path for folder in ("python", "ops", "examples") for path in (ROOT / folder).rglob("*.py")]
    users = [path for path in files if private.search(path.read_text()) and path.parent.name != "private"]
    assert {path.name for path in users} == {"private.py", "inductor.py"}


def test_schemas():
    op, _ = define("op(Tensor x, *, int n=1) -> Tensor")
    assert isinstance(op, private.OpOverload)
    assert private.schema_of(op) == private.parse_schema(f"{op.name()}(Tensor x, *, int n=1) -> Tensor")
    x = torch.ones(1)
    assert private.accepts(op, (x,), {"n": 2})
    assert not private.accepts(op, (x, 2), {}) and not private.accepts(op, ("text",), {})


def test_finding_an_overload_that_came_later():
    op, library = define()
    assert private.find_operator(op.name()) is op is private.find_operator(f"{op.name()}.default")
    assert private.find_operator(f"{op.name()}.later") is None
    library.define("op.later(int n) -> int")
    assert private.find_operator(f"{op.name()}.later").name() == f"{op.name()}.later"


def test_kernels_and_their_removal():
    op, library = define(fake=None)
    assert private.has_kernel(op.name(), "CPU") and not private.has_fake(op)
    torch.library.register_fake(op, torch.empty_like, lib=library)
    assert private.has_fake(op)
    extra = torch.library.Library(library.ns, "IMPL")
    for key in private.WATCHING_KEYS:
        if key != "Meta":
            assert not private.has_kernel(op.name(), key)
            extra.impl("op", torch.neg, key)
            assert private.has_kernel(op.name(), key)
    private.unregister(extra)
    assert not private.has_kernel(op.name(), "Python") and op(torch.ones(1)).item() == 2


def test_every_call_goes_through_the_entry_point():
    op, _ = define()
    for owner in (op, op.overloadpacket):
        original = private.entry_point(owner)
        private.set_entry_point(owner, lambda x, original=original: -original(x))
        assert owner(torch.ones(1)).item() == -2


def test_a_boxed_call():
    op, _ = define()
    call = private.boxed_call(op)
    assert call(torch.ones(1)).item() == 2
    with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor'"):
        call("text")


def test_what_watches_a_call():
    plain, learned = torch.ones(1), torch.ones(1, requires_grad=True)
    assert not private.watched(plain, None) and not private.watched() and private.watched(plain, learned)
    assert private.needs_grad((), {"x": [learned]}) and not private.needs_grad((plain, 2), {})
    with torch.no_grad():
        assert not private.watched(learned) and not private.needs_grad((learned,), {})
    with torch.device("cpu"):
        assert private.watched()
    with forward_ad.dual_level():
        assert private.in_dual_level() and private.watched(plain)
    assert not private.in_dual_level() and not private.transforms_active()
    assert torch.vmap(lambda x: x * private.transforms_active())(plain).item() == 1


def test_a_call_below_autograd_records_nothing():
    op, library = define()

    def autograd(keys, x):
        return private.call_below_autograd(op, keys, (x,), {})

    library.impl("op", autograd, "Autograd", with_keyset=True)
    result = op(torch.ones(1, requires_grad=True))
    assert result.item() == 2 and not result.requires_grad


def test_views_and_versions():
    x = torch.ones(2, 2, requires_grad=True).clone()
    assert private.view_base(x[0]) is x and private.view_base(x) is None
    assert private.storage_of(x[0]) == private.storage_of(x[1]) != private.storage_of(x.clone())
    assert private.is_ordinary_view(x[0]) and not private.is_ordinary_view(x.unbind()[0])
    assert private.version(x) == 0 and private.version(x.add_(1)) == 1
    with torch.inference_mode():
        assert private.version(torch.ones(1)) == 0


def test_autocast_off():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with private.autocast_off():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_symbolic_numbers():
    with private.fake_tensor_mode() as mode:
        count = torch.empty(4).nonzero().shape[0]
        assert private.hint(count) is None
        private.assume(count > 2)
        assert count > 1
    size = mode.from_tensor(torch.empty(7), static_shapes=False).shape[0]
    assert isinstance(size, torch.SymInt) and private.hint(size * 2) == 14 and private.hint(3) == 3
    assert not mode.shape_env.guards


def test_equal_calls_are_not_merged_or_dropped():
    calls = itertools.count()
    op, _ = define(kernel=lambda x: x + next(calls))
    private.keep_every_call(op)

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
        private.reset_dynamo()
    assert len(log.graphs) == 2


@pytest.mark.parametrize("in_export", [False, True])
def test_tracing_another_function_in_an_operators_place(in_export):
    op, library = define()
    private.functionalize_as(op, torch.neg, library, in_export)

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
        inductor.set_decomposition(op, function)
        with torch.compiler.config.patch(force_disable_caches=True):
            assert compiled(lambda x: op(x))(torch.ones(1)).item() == wanted


def test_inductors_lowerings():
    op, _ = define(fake=lambda x: x.new_empty(1, *x.shape))
    inductor.lower_as(op, lambda table, x: table[torch.ops.aten.unsqueeze.default](x, 0))
    assert compiled(lambda x: op(x))(torch.ones(2)).tolist() == [[1, 1]]
    assert op in sys.modules[inductor.MODULE].lowerings


@pytest.mark.parametrize("layer", [0, 1])
def test_storage_offsets_survive_inductor(layer):
    """Importing Inductor has called inductor.keep_storage_offsets and inductor.rebase_input_views."""

    def fill(x):
        x.fill_(1)

    op, _ = define("op(Tensor(a!) x) -> ()", fill, lambda x: None)
    x = torch.zeros(3, 2, 4)
    compiled(lambda t: op(t[1]))(x[layer])
    assert x.sum(2).nonzero().tolist() == [[layer, 1]]


def test_inductor_is_steered_to_out_overloads(zoo):
    """Importing Inductor has called inductor.steer_out_variants."""
    x = torch.randn(6)
    result, (code,) = run_and_get_code(compiled(lambda t: zoo.mul(zoo.mul(t, t), t)), x)
    assert torch.equal(result, x * x * x)
    assert code.count("zoo.mul.out(") == (2 if inductor.SWAPS_OUTS else 0)
    assert inductor.SWAPS_OUTS or not "2.13" <= torch.__version__ < "2.17"


def test_the_parts_of_a_module():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    children, parameters, buffers = private.module_tables(module[0])
    assert not children and "weight" in parameters and "running_mean" in buffers
    assert private.module_tables(module)[0] == {"0": module[0]}
    after, before = private.forward_hooks(module)
    module.register_forward_hook(print), module.register_forward_pre_hook(repr)
    assert [*after.values(), *before.values()] == [print, repr]
    home = torch.nn.modules.module
    for register in (home.register_module_forward_hook, home.register_module_forward_pre_hook):
        assert not private.every_module_is_hooked()
        with register(print):
            assert private.every_module_is_hooked()


def test_convolutions_and_weight_norm():
    layer, x = torch.nn.Conv1d(1, 1, 1), torch.ones(1, 3)
    assert torch.equal(private.convolution_method(layer)(layer, x, layer.weight, layer.bias), layer(x))
    setattr(layer, private.CONVOLUTION_METHOD, max)
    assert private.convolution_method(layer) is max
    assert getattr(torch, private.WEIGHT_NORM)(
        torch.tensor([[3.0, 4.0]]), torch.tensor([[5.0]]), 0
    ).tolist() == [[3, 4]]


def test_a_parents_conversion_is_intercepted():
    module, seen = torch.nn.Sequential(torch.nn.Linear(1, 1)), []
    private.intercept_conversions(module[0], lambda convert: seen.append(convert(torch.ones(1)).dtype))
    module.half().to(torch.float64)
    assert seen == [torch.float16, torch.float64] and module[0].weight.dtype == torch.float32


def test_a_tensor_without_data():
    class Seven(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            return torch.tensor(7)

    tensor = private.tensor_without_data(Seven, torch.empty(2, 3, dtype=torch.int8, device="meta").T)
    assert type(tensor) is Seven and tensor.is_cpu and tensor.dtype == torch.int8
    assert tensor.shape == (3, 2) and tensor.stride() == (1, 3) and tensor.sum().item() == 7


def test_a_kernel_is_called_by_its_key():
    op, library = define()
    library.impl("op", lambda x: x + 2, "CUDA")
    assert [private.call_kernel(op, key, [torch.zeros(1)]).item() for key in ("CPU", "CUDA")] == [1, 2]


def test_each_autocast_key_belongs_to_its_device():
    for key, device in private.AUTOCAST_DEVICES.items():
        assert torch._C._dispatch_key_for_device(device) == key and hasattr(
            torch._C.DispatchKey, f"Autocast{key}"
        )


def test_an_untracked_view_has_no_base():
    with private.untracked():
        assert torch.ones(2).view(1, 2)._base is None


def test_starting_a_back_end_names_its_device():
    program = "import torch; from ferrule._torch import private; private.start_private_use_backend('npu'); print(torch.device('privateuseone'))"
    assert python(program).stdout == "npu\n"
