"""A packed weight, the parameter that stands for it, and the module that holds both."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ferrule._torch import private
from ferrule._torch.builtin import ops
from ferrule.models.weights import formats, rounding
from ferrule.models.weights.deferred import Deferred, Stored, stored_form, values_of
from ferrule.models.weights.rounding import Evidence
from ferrule.models.weights.view import WeightView, plain, refuse_write, without_memory

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MOST_DRIFT = 0.5  # of any column, for new values to keep the old ones' format and input scales
# By the id of their packed data, so that a copy or a pickle keeps what was tied.
_parameters: weakref.WeakValueDictionary[int, PackedParameter] = weakref.WeakValueDictionary()


def matrices_of(weight: Tensor, transposed: bool, kernel: tuple[int, ...]) -> Tensor:
    """[outputs, inputs], or a stack of those."""
    return weight.movedim(1, -1).flatten(1) if kernel else weight.mT if transposed else weight


class PackedWeight(NamedTuple):
    """One matrix, or one for each expert."""

    data: Tensor
    format: str
    input_scales: Tensor | None
    outputs: int
    inputs: int
    dtype: torch.dtype  # of the original
    transposed: bool  # the original is [inputs, outputs]
    input_order: Tensor | None = None
    kernel: tuple[int, ...] = ()  # of a convolution, whose inputs are [*kernel, channels]

    @property
    def shape(self) -> torch.Size:
        if self.kernel:
            return torch.Size((self.outputs, self.inputs // math.prod(self.kernel), *self.kernel))
        widths = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return torch.Size((*self.data.shape[:-3], *widths))

    def rows(self, ids: Tensor) -> Tensor:
        sizes = self.outputs, self.inputs
        if self.data.dtype == torch.uint8:
            return ops.quantized_embedding(ids, self.data, *sizes, self.format, self.input_scales, self.dtype)
        return ops.embedding(ids, self.data, *sizes, self.dtype)

    def unpack(self) -> Tensor:
        if self.data.ndim == 4:
            scales = [None] * len(self.data) if self.input_scales is None else self.input_scales
            pairs = zip(self.data, scales, strict=True)
            return torch.stack([self._replace(data=data, input_scales=own).unpack() for data, own in pairs])
        rows = self.rows(torch.arange(self.outputs))
        rows = rows if self.input_order is None else rows[:, self.input_order.argsort()]
        if self.kernel:
            kernels = rows.unflatten(1, (*self.kernel, -1)).movedim(-1, 1)
            return kernels.clone(memory_format=torch.contiguous_format)
        return rows.T.contiguous() if self.transposed else rows

    @property
    def fresh_format(self) -> str:
        """What other values are rounded to. Others' formats are only for their own values."""
        return self.format if self.format in (*formats.DTYPES, formats.INT8) else formats.INT4

    def holding(self, stored: Stored) -> PackedWeight:
        return self._replace(**stored._asdict())


class Slot:
    """The packed weight behind one parameter, and the modules that share it."""

    def __init__(self, weight: PackedWeight) -> None:
        self.weight = weight
        self.owners: weakref.WeakKeyDictionary[PackedModule, str] = weakref.WeakKeyDictionary()
        self.unpacked: weakref.ref[Tensor] | None = None
        self.load: Load | None = None
        self.is_exported = False  # a graph holds the data

    def held_values(self) -> Tensor | None:
        return self.unpacked() if self.unpacked else None

    def values(self) -> Tensor:
        if (values := self.held_values()) is None:
            # To leave inference mode also turns on autograd, which fails below forward mode.
            outside = (
                torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
            )
            with outside, torch.autocast("cpu", enabled=False):
                values = self.weight.unpack()
            self.unpacked = weakref.ref(values)
        return values

    @torch.inference_mode(False)
    def replace(self, stored: Stored, is_edit: bool = False) -> None:
        """Values that are being edited stay unrounded in their views, so that many small writes add up."""
        old, self.weight = self.weight, self.weight.holding(stored)
        if (parameter := _parameters.pop(id(old.data), None)) is not None:
            _parameters[id(stored.data)] = parameter
        for module, name in self.owners.items():
            module.hold(name, self.weight)
        if self.is_exported and old.data is not stored.data:
            # The graph shares the model's other parameters, and would mix the new ones with this.
            with torch.inference_mode(old.data.is_inference()):
                old.data.set_(torch.UntypedStorage())
            self.is_exported = False
        if not is_edit and (values := self.held_values()) is not None:
            values.copy_(self.weight.unpack())

    def _repack(self, matrices: Tensor) -> Stored:
        """With the same input scales, and if it can be in place, so that programs go on."""
        old = self.weight
        data = rounding.pack(matrices, old.fresh_format, old.input_scales)
        if private.storage_users(old.data) == 1:
            with torch.inference_mode(old.data.is_inference()):
                data = old.data.copy_(data)
        return Stored(data, old.format, old.input_scales)

    @torch.inference_mode(False)
    @torch.autocast("cpu", enabled=False)  # type: ignore[untyped-decorator]
    def assign(self, values: Tensor, bias: Tensor | None = None) -> None:
        old, is_edit = self.weight, plain(values) is self.held_values()
        values, before = plain(values).detach().to("cpu", old.dtype), old.unpack()
        if torch.equal(values, before):  # rounding them again would add to the error
            return
        matrices, before = (matrices_of(own, old.transposed, old.kernel) for own in (values, before))
        format = old.fresh_format
        keeps_scales = format == formats.of_dtype(old.dtype) or (
            old.format == format and _is_near(matrices, before)
        )
        if keeps_scales:
            stored = self._repack(matrices)
        else:
            scales = rounding.input_scales([matrices]) if format not in formats.DTYPES else None
            bias = getattr(next(iter(self.owners), None), "bias", None) if bias is None else bias
            stored = rounding.round_matrices(matrices, format, scales, Evidence(bias=bias))
        self.replace(stored, is_edit)
        if self.load:
            self.load.has_changed = True
            if self.load.uncalibrated or not keeps_scales:
                self.load.uncalibrated = values, (self.load.uncalibrated or (values, format))[1]


@dataclasses.dataclass
class Load:
    """What a `load_state_dict` of a whole model has done to one weight."""

    has_changed: bool = False
    uncalibrated: tuple[Tensor, str] | None = None  # values that need other input scales, and its format


def _is_near(new: Tensor, old: Tensor) -> bool:
    pairs = zip(rounding.each_matrix(new), rounding.each_matrix(old), strict=True)
    return all(((a.float() - b).norm(dim=0) <= _MOST_DRIFT * b.float().norm(dim=0)).all() for a, b in pairs)


class PackedParameter(WeightView, nn.Parameter):
    """It has the original's shape and no memory. A read unpacks it, and a write raises."""

    source: Slot
    described_as = "a packed weight that needs gradients"

    def compute(self) -> Tensor:
        return self.source.weight.unpack()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return packed_parameter(copy.deepcopy(self.source.weight, memo))


def packed_parameter(weight: PackedWeight) -> PackedParameter:
    """There is one for each packed tensor."""
    if (parameter := _parameters.get(id(weight.data))) is None:
        like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        parameter = _parameters[id(weight.data)] = without_memory(PackedParameter, Slot(weight), like)
    return parameter


class PackedModule(nn.Module):
    """Code such as `functional_call` and `prune` puts another tensor in a parameter's place. The module's own
    class then computes with that."""

    packed_parameters: dict[str, PackedParameter] = {}  # noqa: RUF012  (for a layer that PEFT makes of this class)

    def packed_weight(self, name: str) -> PackedWeight:
        raise NotImplementedError

    def hold(self, name: str, weight: PackedWeight) -> None:
        """Makes `packed_weight` give it."""
        raise NotImplementedError

    def is_packed(self, name: str) -> bool:
        own = self.packed_parameters.get(name)
        return type(own) is PackedParameter and private.module_tables(self)[1].get(name) is own

    def packed_names(self) -> list[str]:
        return [name for name in self.packed_parameters if self.is_packed(name)]

    def runs_packed(self, name: str) -> bool:
        if torch.compiler.is_exporting():  # it has put a fake in each parameter's place
            return name in self.packed_parameters and name in private.module_tables(self)[1]
        if torch.jit.is_tracing():  # whose result would crash torch.jit.save
            raise RuntimeError("torch.jit.trace cannot hold a packed weight; use torch.export")
        return self.is_packed(name) and not (torch.is_grad_enabled() and getattr(self, name).requires_grad)

    def own(self, name: str, parameter: PackedParameter) -> None:
        vars(self).setdefault("packed_parameters", {})[name] = parameter
        private.module_tables(self)[1][name] = parameter
        parameter.source.owners[self] = name
        self.hold(name, parameter.source.weight)

    def disown(self, name: str) -> None:
        """The parameter is about to be replaced for good."""
        slot = self.packed_parameters.pop(name).source
        del slot.owners[self]
        self.hold(name, slot.weight.holding(Stored(torch.empty(0), "float32")))

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """A layer that gets another dtype or device, as some routers give themselves, is unpacked first."""
        for name in self.packed_names():
            parameter = self.packed_parameters[name]
            probe = torch.zeros(1, dtype=parameter.dtype)
            if fn(probe) is not probe:
                slot = parameter.source
                for module, own in list(slot.owners.items()):
                    module.disown(own)
                del _parameters[id(slot.weight.data)]
                parameter.become(slot.values().clone())
        return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        if "packed_parameters" in vars(self) and self.is_packed(name) and value is not getattr(self, name):
            refuse_write()
        super().__setattr__(name, value)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        """Where this is overridden, Dynamo does not mark the parameters, which fails for a tied one."""
        return super().named_parameters(*args, **kwargs)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if vars(self).get("packed_parameters", {}).get(name, param) is not param:
            self.disown(name)
        super().register_parameter(name, param)


class MarkedState(dict[str, Any]):
    """As the destination of `state_dict`, it gets an empty tensor for each packed weight."""


def save_weights(module: PackedModule, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    marked = {prefix + name for name in module.packed_names()} if isinstance(state, MarkedState) else ()
    for key in [prefix + name for name, _ in module.named_parameters(remove_duplicate=False)]:
        value = state.get(key)
        if key in marked:
            state[key] = torch.empty(0, dtype=state[key].dtype)
        elif type(value) is WeightView:  # with keep_vars, it is the parameter
            values = value.read()
            state[key] = WeightView.of(value.source, values, values, is_writable=True)


def load_weights(module: PackedModule, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    for name in module.packed_names():
        given, parameter = state.get(prefix + name), module.packed_parameters[name]
        if not isinstance(given, Tensor) or given.shape != parameter.shape:
            continue  # PyTorch reports it
        is_own = isinstance(given, WeightView) and given.source is parameter.source
        if metadata.get("assign_to_params_buffers") and not is_own:
            warnings.warn(
                "load_state_dict: with assign=True the model shares the given tensors, so its weights are no "
                "longer packed",
                stacklevel=1,
            )
            module.disown(name)
        else:
            parameter.source.assign(given, state.get(f"{prefix}bias"))
            state[prefix + name] = parameter


@dataclasses.dataclass(eq=False)
class Packable:
    """A parameter that can be packed. It holds no tensor, so that each original is freed in its turn."""

    owners: Sequence[tuple[nn.Module, type]]  # each with the class that it will get
    name: str
    transposed: bool
    kernel: tuple[int, ...] = ()

    @property
    def module(self) -> nn.Module:
        return self.owners[0][0]

    def parameter(self) -> Tensor:
        parameter: Tensor = private.module_tables(self.module)[1][self.name]
        return parameter

    def matrices(self) -> Tensor:
        weight = self.parameter().detach()
        weight = values_of(weight).to(weight.dtype) if self.kernel else weight
        return matrices_of(weight, self.transposed, self.kernel)

    @property
    def shape(self) -> Sequence[int]:
        """Of its matrices, which for a convolution are a copy."""
        own = self.parameter().shape
        return (own[0], own[1:].numel()) if self.kernel else self.matrices().shape

    def keep(self) -> None:
        """For a weight that is rounded already. If no format holds its values, int8 comes nearest."""
        stored = stored_form(self.parameter().detach() if self.kernel else self.matrices())
        self.replace(stored or Stored(rounding.pack(self.matrices(), "int8"), "int8"))

    def replace(self, stored: Stored) -> None:
        module = self.module
        if isinstance(module, PackedModule) and self.name in module.packed_parameters:
            module.packed_parameters[self.name].source.replace(stored)
            return
        (outputs, inputs), dtype = self.shape[-2:], self.parameter().dtype
        weight = PackedWeight(
            *stored[:3], outputs, inputs, dtype, self.transposed, stored.input_order, self.kernel
        )
        original = weakref.ref(self.parameter())
        for owner, _ in self.owners:
            private.module_tables(owner)[1][self.name] = None
        held: Any = original()
        if held is not None:  # as by an optimizer, which then holds the packed weight
            gradient = held.grad
            private.swap_tensors(held, packed_parameter(weight))
            held.grad, _parameters[id(weight.data)] = gradient, held
        install(self.owners, self.name, weight)


def install(owners: Sequence[tuple[nn.Module, type]], name: str, weight: PackedWeight) -> None:
    """In place of each module's parameter of that name. Unpickling calls it too."""
    parameter = packed_parameter(weight)
    module: Any
    for module, kind in owners:
        if not isinstance(module, PackedModule):
            module.__class__ = kind
            module.register_state_dict_post_hook(save_weights)
            module.register_load_state_dict_pre_hook(load_weights)
        module.own(name, parameter)


def is_plain_parameter(weight: Any) -> bool:
    return type(weight) in (nn.Parameter, Deferred) and weight.dtype in FLOATS


def packed_weights(model: nn.Module) -> list[tuple[PackedModule, PackedWeight]]:
    """A tied one is listed for each of its modules."""
    modules = [module for module in model.modules() if isinstance(module, PackedModule)]
    return [(module, module.packed_weight(name)) for module in modules for name in module.packed_names()]


def held_bytes(model: nn.Module) -> int:
    """Of parameters and buffers, with a shared one counted once."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if type(t) is not PackedParameter]
    return sum({t.data_ptr(): t.nbytes for t in tensors}.values())
