"""The private names of PyTorch that Ferrule uses, in one place for the day that one moves."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.fx.traceback
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

__all__ = ["OpOverload", "OpOverloadPacket"]

if torch.__version__ < "2.10.0.dev":
    raise ImportError(f"Ferrule needs PyTorch 2.10 or newer, but this is {torch.__version__}")

parse_schema = torch._C.parse_schema
transforms_active = torch._C._are_functorch_transforms_active
assume: Callable[[Any], None] = torch._check

# Keys that are on only while something watches or rewrites calls: a mode, a subclass, a tracer, a transform.
WATCHING_KEYS = (
    "PreDispatch",
    "PythonTLSSnapshot",
    "Python",
    "FuncTorchDynamicLayerFrontMode",
    "Tracer",
    "Functionalize",
    "Batched",
    "Meta",
)

_any_requires_grad = torch._C._any_requires_grad
_grad_enabled = torch.is_grad_enabled
_jit_tracing = torch._C._is_tracing
_overrides = torch.overrides.has_torch_function
_below_autograd = torch._C._AutoDispatchBelowAutograd
_after_autograd = torch._C._after_autograd_keyset
_functorch = torch._C._functorch
_is_wrapped = _functorch.is_functorch_wrapped_tensor


def _keys(*names: str) -> Any:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


def watched(*tensors: Any) -> bool:
    """Whether a call must go through autograd, __torch_function__ or a tracer. Every wrapper asks."""
    return (
        _overrides(tensors or (None,))
        or forward_ad._current_level >= 0
        or (_grad_enabled() and _any_requires_grad(*tensors))
        or _jit_tracing()
    )


_ORDINARY_KEYS = _keys("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")
_USUALLY_INCLUDED = _keys("BackendSelect", "ADInplaceOrView")
_EXCLUDABLE, _USUALLY_EXCLUDED = (
    _keys("AutocastCPU", "AutogradFunctionality", "ADInplaceOrView"),
    _keys("AutocastCPU"),
)


def has_ordinary_keys(tensor: torch.Tensor) -> bool:
    """Of a dense CPU tensor that no transform wraps."""
    return bool(torch._C._dispatch_keys(tensor) == _ORDINARY_KEYS)


def is_autograd_first() -> bool:
    """Whether gradients are on, and nothing in this thread would see a call before autograd does."""
    return (
        torch._C._dispatch_tls_local_include_set() == _USUALLY_INCLUDED
        and torch._C._dispatch_tls_local_exclude_set() & _EXCLUDABLE == _USUALLY_EXCLUDED
        and _grad_enabled()
        and not (torch._C._len_torch_function_stack() or forward_ad._current_level >= 0 or _has_traced_duals)
    )


def needs_grad(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return _grad_enabled() and _any_requires_grad(*args, **kwargs)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


_has_traced_duals = False


def in_compiled_dual_level() -> bool:
    """A graph from torch.compile enters its level without telling forward_ad. Asking C++ takes an exception,
    so we ask only once a tracer has been seen within a level."""
    global _has_traced_duals
    if forward_ad._current_level >= 0:
        _has_traced_duals = _has_traced_duals or (
            "torch._dynamo" in sys.modules and torch._guards.TracingContext.try_get() is not None
        )
        return False
    if transforms_active() and any(
        each.key() == _functorch.TransformType.Jvp for each in _functorch.get_interpreter_stack()
    ):
        return True
    if not _has_traced_duals:
        return False
    with contextlib.suppress(RuntimeError), unwatched(), torch.inference_mode(False):
        torch._make_dual(torch.empty(0), torch.empty(0), level=0)
        return True
    return False


@contextlib.contextmanager
def known_dual_level() -> Iterator[None]:
    forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = -1


def may_be_differentiated_twice(tensor: torch.Tensor) -> bool:
    levels = 0
    while _functorch.is_gradtrackingtensor(tensor) or _functorch.is_batchedtensor(tensor):
        levels += _functorch.is_gradtrackingtensor(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return levels > 1 or tensor.requires_grad


def is_transformed(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether these may be part of something that `detach` would cut them off from."""
    return transforms_active() or in_dual_level() or any(map(_is_wrapped, tensors))


def plain_apply(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a Function with these methods, less the Python that looks for transforms."""
    kind: Any = type(
        name, (torch.autograd.Function,), {method.__name__: staticmethod(method) for method in methods}
    )
    return super(torch.autograd.Function, kind).apply


def applied_at_this_level(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a Function with these methods, for an Autograd kernel. Under torch.func such a kernel is
    called once for each transform, as PyTorch's own are."""
    members = {method.__name__: staticmethod(method) for method in methods}
    ordinary: Any = type(name, (torch.autograd.Function,), members)
    single_level: Any = type(name, (torch.autograd.function._SingleLevelFunction,), members)

    def apply(*args: Any) -> Any:
        if not transforms_active():
            return ordinary.apply(*args)
        with enable_single_level_autograd_function():
            return single_level.apply(*args)

    return apply


@contextlib.contextmanager
def recording_below(grad_enabled: bool) -> Iterator[None]:
    """A Function's forward turns both kinds of derivative off, for the outer transforms too."""
    with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True), _below_autograd():
        yield


def on_primals(function: Callable[..., Any], *groups: Iterable[torch.Tensor | None]) -> tuple[Any, ...]:
    """For a Function's jvp, within a kernel. Calls `function` on these lists less their tangents, as code
    that may
    start transforms of its own, and that outer transforms differentiate."""

    def each(change: Callable[[torch.Tensor], Any], tensors: Iterable[torch.Tensor | None]) -> list[Any]:
        return [None if t is None else change(t) for t in tensors]

    with forward_ad._set_fwd_grad_enabled(True):
        if not transforms_active():
            return tuple(
                function(*(each(lambda t: forward_ad.unpack_dual(t).primal, group) for group in groups))
            )
        interpreter = retrieve_current_functorch_interpreter()
        if interpreter.key() != _functorch.TransformType.Jvp:
            raise NotImplementedError(
                "a Ferrule operator takes no dual tensor made inside torch.func.grad; use torch.func.jvp"
            )
        level = interpreter.level()
        # Within a transform's kernel nearly every key is off, even those of conjugates and of lazy zeros.
        included = torch._C._dispatch_tls_local_include_set()
        with torch._C._ForceDispatchKeyGuard(included, _AUTOCAST), interpreter.lower():
            results = function(
                *(each(lambda t: _functorch._unwrap_for_grad(t, level), group) for group in groups)
            )
        return tuple(each(lambda t: _functorch._wrap_for_grad(t, level), results))


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """No transform or dispatch mode sees the calls within."""
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        yield


batched, unbatched = _functorch._add_batch_dim, _functorch._unwrap_batched


def innermost_vmap() -> tuple[int, int, str]:
    """Its level, batch size and randomness."""
    interpreter: Any = retrieve_current_functorch_interpreter()
    return interpreter.level(), interpreter.batch_size(), interpreter.randomness()


def below_vmap() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_keys("FuncTorchBatched"))


def below_vmap_mode() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_keys("FuncTorchVmapMode"))


def call_below_autograd(op: OpOverload, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _below_autograd():
        return op.redispatch(keys & _after_autograd, *args, **kwargs)


def skipped_without_derivatives(op: OpOverload, autograd: Callable[..., Any]) -> Callable[..., Any]:
    """An Autograd kernel that passes a call under no_grad straight on."""
    redispatch = op._handle.redispatch_boxed

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _grad_enabled() or forward_ad._current_level >= 0 or _has_traced_duals or transforms_active():
            return autograd(keys, *args, **kwargs)
        return redispatch(keys & _after_autograd, *args, **kwargs)

    return kernel


def counting_outer_writes(op: OpOverload) -> Callable[..., Any]:
    """An ADInplaceOrView kernel. The runtime bumps the version of what a subclass wraps, but autograd reads
    the outer one."""
    redispatch, python = op._handle.redispatch_boxed, torch._C.DispatchKey.Python

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keys.has(python):
            written = _pytree.tree_leaves(written_by(op, args, kwargs))
            wrappers: list[Any] = [t for t in written if wraps_tensors(t)]
            torch.autograd.graph.increment_version(wrappers)
        return redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args, **kwargs)

    return kernel


def call_kernel(op: OpOverload, key: str, args: Any, kwargs: dict[str, Any] | None = None) -> Any:
    """Runs the kernel for one dispatch key, whatever the arguments' own."""
    return op.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs or {})


def call_found_kernel(kernel: Any, key: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """One that torch.library.get_kernel gave."""
    return kernel.call_boxed(_keys(key), *args, **kwargs)


def below_autograd() -> Any:
    return _below_autograd()


def operators_in(namespace: str) -> list[OpOverload]:
    names = sorted(torch._C._dispatch_get_all_op_names())
    return [op for name in names if name.startswith(f"{namespace}::") and (op := find_operator(name))]


def backward_on_this_thread() -> None:
    """PyTorch counts one such device, and has no thread for the gradients of another."""
    torch._C._set_multithreading_enabled(False)


def key_shardings_by_every_argument(op: OpOverload) -> None:
    """DTensor would remember results' sizes by only those from the first int on."""
    home: Any = sys.modules["torch.distributed.tensor"]
    keys = home.DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[op]
    keys.static_argnum, keys.static_kwargkey = (
        0,
        [a.name for a in op._schema.arguments if a.kwarg_only] or None,
    )


JAGGED = "torch.nested._internal.nested_tensor"


def start_private_use_backend(name: str) -> None:
    """Names the PrivateUse1 device, and gives it the guard and hooks of one device with one stream."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name)


SWAPS_STORAGES = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(a: Any, b: Any) -> None:
    """Exchanges what two storages hold, under all their tensors."""
    a._swap_data_ptr_(b)


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor has it too. The storage's Python object counts as one user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def untracked() -> Any:
    """In this context, a view is a tensor of its own."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def storage_of(tensor: torch.Tensor) -> int:
    """A number that tensors share if they share a storage."""
    while _is_wrapped(tensor) and not torch._is_functional_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def is_real(tensor: torch.Tensor) -> bool:
    """False for a subclass, and for what a tracer has put in a tensor's place."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (
        torch._is_functional_tensor(tensor) or _is_wrapped(tensor)
    )


def is_being_compiled() -> bool:
    """Whether AOTAutograd is tracing forward and backward."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # under is_grads_batched
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
negated_view = torch._neg_view
wraps_tensors = _python_dispatch.is_traceable_wrapper_subclass


def map_wrapped_tensors(function: Callable[..., Any], tensor: Any) -> Any:
    return _python_dispatch.transform_subclass(tensor, lambda _, inner: function(inner))


class EagerMode(_python_dispatch.TorchDispatchMode):
    """A mode that does not import Dynamo on its first use, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that its schema marks as written."""
    return [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(op._schema.arguments if op._schema.is_mutable else ())
        if argument.alias_info and argument.alias_info.is_write
    ]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_ordinary_view(tensor: torch.Tensor) -> bool:
    """False for the views that autograd will not let be written, such as those of unbind."""
    autograd: Any = torch._C._autograd
    return autograd._get_creation_meta(tensor) == autograd.CreationMeta.DEFAULT


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def hint(value: Any) -> Any:
    """The example's value of a symbolic number, without guarding on it. None if it depends on data."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def forget_sizes_not_in(results: list[torch.Tensor]) -> None:
    """A new size that no result has, or that a clause has tied to others, is not for the tracer to find."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    mode = torch._guards.detect_fake_mode()
    if mode and mode.shape_env:
        pending, used = mode.shape_env.pending_fresh_unbacked_symbols, free_unbacked_symbols(results)
        pending[:] = [s for s in pending if s in used and s not in mode.shape_env.replacements]


def parameter_names(name: str) -> list[list[str]]:
    """Of each overload of "ns::op"."""
    return [[a.name for a in schema.arguments] for schema in torch._C._jit_get_schemas_for_operator(name)]


def schema_of(op: OpOverload) -> Any:
    return op._schema


def entry_point(op: Any) -> Callable[..., Any]:
    """What calling an operator or its packet does, less one Python frame."""
    return op._op


def boxed_call(op: OpOverload) -> Callable[..., Any]:
    """Calls the operator without looking for __torch_function__, which is an eighth of a small call."""
    return functools.partial(torch._C._dispatch_call_boxed, op._handle)


def set_entry_point(op: Any, function: Callable[..., Any]) -> None:
    op._op = function
    if isinstance(op, torch._ops.OpOverloadPacket):  # TorchScript knows an operator by this function
        script_as(function, op._qualified_op_name)


_scripted: set[Callable[..., Any]] = set()  # kept for good, since TorchScript knows each by its address


def script_as(function: Callable[..., Any], name: str) -> None:
    """Has TorchScript compile a call of the function as one of the operator "ns::op"."""
    _scripted.add(function)
    torch.jit._builtins._register_builtin(function, name)


def find_operator(name: str) -> OpOverload | None:
    """The operator named "ns::op" or "ns::op.overload", if it is defined."""
    qualified, _, overload = name.partition(".")
    namespace, _, short = qualified.partition("::")
    overload = "" if overload == "default" else overload
    if not any(
        schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(qualified)
    ):
        return None
    packet = getattr(getattr(torch.ops, namespace), short)
    if (overload or "default") not in packet.overloads():
        torch._ops._refresh_packet(packet)
    # Not getattr: an overload may share its name with an attribute of the packet.
    found = vars(packet).get(overload or "default")
    return found if isinstance(found, OpOverload) else packet.__getattr__(overload or "default")


def defined_operator(name: str) -> OpOverload:
    found = find_operator(name)
    assert found is not None, name
    return found


def lasting_library(namespace: str, kind: str, key: str = "") -> torch.library.Library:
    """PyTorch undoes a library's registrations at exit, while daemon threads and `atexit` may still call."""
    library = torch.library.Library(namespace, kind, key)
    for reference in weakref.getweakrefs(library):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.atexit = False
    return library


def has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def keys_of_other_kernels(name: str) -> list[str]:
    """Those that were registered neither by the bridge nor through `lasting_library`, which defined it."""
    dump = torch._C._dispatch_dump(name)
    ours = {"registered at ferrule:0", *re.findall(r"^debug: (.*)", dump, re.MULTILINE)}
    kernels = re.findall(r"^(\w+)(?:\[alias\])?: (.*?) :: .* \]$", dump, re.MULTILINE)
    return [key for key, place in kernels if place not in ours]


def has_fake(op: OpOverload) -> bool:
    name = op.name()
    registered = torch._library.simple_registry.singleton.find(name).fake_impl.kernel is not None
    return registered or has_kernel(name, "Meta") or has_kernel(name, "CompositeImplicitAutograd")


def accepts(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        torch._C._check_schema_allow_fake_script_object(op._schema, *args, **kwargs)
    except RuntimeError:
        return False
    return True


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def keep_every_call(op: OpOverload) -> None:
    """Tracers then keep calls in order. A tag does not stop them merging calls with equal arguments."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(op, effects._EffectType.ORDERED)


def reset_dynamo() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def functionalize_draws(
    op: OpOverload, barrier: Callable[[Any], None] | None, library: torch.library.Library
) -> None:
    """For a random operator under Inductor. A barrier is traced on what it writes before each call, and
    on that and its results afterwards."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        inductor = sys.modules.get("torch._inductor.virtualized")
        if torch.compiler.is_exporting() and not (inductor and inductor.V.aot_compilation is True):
            return mode.__torch_dispatch__(func, types, args, kwargs)
        if torch.fx.traceback.get_current_meta().get("recompute"):
            raise RuntimeError(
                f"{op.name()} draws random numbers, and a compiled torch.utils.checkpoint would draw others "
                "in backward. Call it outside the checkpoint."
            )
        if barrier:
            with mode:
                barrier(written_by(op, args, kwargs))
        results = mode.__torch_dispatch__(func, types, args, kwargs)
        if barrier:
            with mode:
                barrier([written_by(op, args, kwargs), results])
        return results

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def functionalize_as(
    op: OpOverload, function: Callable[..., Any], library: torch.library.Library, in_export: bool = True
) -> None:
    """Has torch.compile, and by default torch.export, trace `function` in the operator's place."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not in_export and torch.compiler.is_exporting():
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with mode:
            return function(*args, **kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


# The end of each dispatch key's name, and its device.
AUTOCAST_DEVICES = {"CPU": "cpu", "CUDA": "cuda", "XPU": "xpu", "MPS": "mps", "PrivateUse1": "privateuseone"}
_AUTOCAST = _keys(*(f"Autocast{key}" for key in AUTOCAST_DEVICES))


def autocast_off() -> Any:
    if torch.compiler.is_dynamo_compiling():  # which cannot trace a guard
        return _traceable_autocast_off()
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


@contextlib.contextmanager
def _traceable_autocast_off() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def fake_tensor_mode() -> Any:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


without_torch_function = torch._C.DisableTorchFunction


def is_anything_watching() -> bool:
    """Whether a mode, tracer or transform must see each of PyTorch's operators."""
    return bool(
        torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or _jit_tracing()
        or transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
    )


def constant_node(value: int) -> Any:
    """What PyTorch's C++ looks for in a SymInt."""
    from torch.fx.experimental._constant_symnode import ConstantIntNode

    node: Any = ConstantIntNode(value)
    node.hint = value
    return node


MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks]


HOOK_TABLES = [
    name for name, value in vars(torch.nn.Module()).items() if "hook" in name and value is not None
]
FORWARD_HOOK_TABLES = frozenset(name for name in HOOK_TABLES if name.startswith("_forward_"))


def described_forward_hooks(module: torch.nn.Module) -> list[tuple[Any, bool, bool]]:
    """Each hook, whether it runs first, and whether it takes the keyword arguments."""
    with_kwargs = module._forward_hooks_with_kwargs, module._forward_pre_hooks_with_kwargs
    return [
        (hook, bool(is_first), key in with_kwargs[is_first])
        for is_first, table in enumerate(forward_hooks(module))
        for key, hook in table.items()
    ]


OPERATORS_HOME = OpOverload.__module__
# Calls of operators; a default device; and the weak table in which torch.compile has each new module noted.
PLUMBING_HOMES = (
    f"{OPERATORS_HOME}.",
    "torch.utils._device.",
    "torch._dynamo.mutation_guard.",
    "torch._dynamo.utils.",
)
FUNCTIONS_TYPE = type(torch._C._VariableFunctions)
has_function_mode = torch._C._len_torch_function_stack


def remove_function_mode(mode: Any) -> None:
    """From wherever it is in the stack, if it is."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(has_function_mode())]
    for other in reversed(modes):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def pure_functions() -> list[Any]:
    """Compiled functions and types that a function mode sees, or that keep no state."""
    native: Any = torch._C
    homes = [
        native._VariableFunctions,
        native._nn,
        native._linalg,
        native._special,
        native._fft,
        native._sparse,
    ]
    operators = [
        getattr(home, name)
        for home in homes
        for name in dir(home)
        if not name.startswith("__") and name != "from_file"
    ]
    return [
        *filter(callable, operators),
        *(native.TensorBase, type(torch.Tensor), native._FunctionBase, native._infer_size),
        *(
            native._log_api_usage_once,
            native._set_grad_enabled,
            native._disabled_torch_function_impl,
            native._disabled_torch_dispatch_impl,
            _functorch.unwrap_if_dead,
        ),
        *(kind for kind in vars(torch.return_types).values() if isinstance(kind, type)),
    ]


def setting_functions() -> list[Callable[[], Any]]:
    native: Any = torch._C
    own = native._get_tracing_state, native._get_mkldnn_enabled, native._get_deterministic_algorithms
    return [*own, _jit_tracing, transforms_active]


def mode_lister() -> Any:
    """The function that gives the dispatch modes which are on."""
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack


def override_tests() -> list[Any]:
    """They are true under any function mode."""
    return [_overrides, torch._C._has_torch_function_unary, torch._C._has_torch_function_variadic]


def module_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its children, parameters and buffers."""
    return [module._modules, module._parameters, module._buffers]


def copy_tables(module: torch.nn.Module) -> None:
    """So that a shallow copy's parameters and buffers can differ from the original's."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = vars(module)[name].copy()


def _hook_tables(module: torch.nn.Module) -> dict[str, Any]:
    state = vars(module)
    return {name: state[name] for name in vars(torch.nn.Module()) if "_hooks" in name and name in state}


def drop_hooks(module: torch.nn.Module, is_dropped: Callable[[Any], bool]) -> None:
    """From a shallow copy. The original keeps them."""
    tables, wrapped = _hook_tables(module), torch.nn.modules.module._WrappedHook
    hooks = [pair for table in tables.values() for pair in table.items()]
    dropped = {key for key, hook in hooks if is_dropped(hook.hook if isinstance(hook, wrapped) else hook)}
    for name, table in tables.items():
        if dropped & table.keys():
            vars(module)[name] = type(table)(pair for pair in table.items() if pair[0] not in dropped)


@contextlib.contextmanager
def hooks_added_first(module: torch.nn.Module) -> Iterator[None]:
    """For a module from another process. Hooks added meanwhile get numbers that its own do not have, and
    those that follow `state_dict` run before its own."""
    handle, earlier = torch.utils.hooks.RemovableHandle, list(module._state_dict_hooks)
    handle.next_id = max(
        [handle.next_id, *(key + 1 for table in _hook_tables(module).values() for key in table)]
    )
    yield
    for key in earlier:
        module._state_dict_hooks[key] = module._state_dict_hooks.pop(key)


def every_module_is_hooked() -> bool:
    home = torch.nn.modules.module
    return bool(home._global_forward_hooks or home._global_forward_pre_hooks)


def intercept_conversions(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    """`to`, `half`, `cuda` and the like then call `function` with what they would apply to each tensor."""
    vars(module)["_apply"] = function


def tensor_without_data(kind: Any, like: torch.Tensor) -> Any:
    """A CPU tensor of a subclass that has __torch_dispatch__, with the geometry of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
    )


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors have its storage, whether Python or only C++ holds them."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1


EXPORTER = "torch.export._trace"


def after_each_export(action: Callable[[Any], None]) -> None:
    """Once EXPORTER is imported. `action` gets each program before torch.export.export returns it."""
    exporter: Any = sys.modules[EXPORTER]
    export = exporter._export

    @functools.wraps(export)
    def export_then_act(*args: Any, **kwargs: Any) -> Any:
        action(program := export(*args, **kwargs))
        return program

    exporter._export = export_then_act


def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    """As torch.utils.swap_tensors, which refuses a tensor that has a weak reference or is in a graph."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def is_compiled(module: torch.nn.Module) -> bool:
    """By its own `compile` method."""
    return module._compiled_call_impl is not None


WEIGHT_NORM, CONVOLUTION_METHOD = "_weight_norm", "_conv_forward"
ALL_TRUE = "_is_all_true"
# What PyTorch's attention and encoder layers call on their fast paths.
NATIVE_ATTENTION, NATIVE_ENCODER_LAYER = "_native_multi_head_attention", "_transformer_encoder_layer_fwd"


def convolution_method(layer: Any) -> Any:
    """The function behind a convolution's `forward`, which people replace to change its padding."""
    return vars(layer).get("_conv_forward") or type(layer)._conv_forward
