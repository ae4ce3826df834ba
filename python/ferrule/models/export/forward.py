"""Exports a module's `forward`, for the calls of its examples, and a transformers model's usual ones."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ferrule._capture.export import Disagreement, NotExportable, Variant
from ferrule._run.model import Model
from ferrule._runtime.exported import Signature, plain_text
from ferrule.models.export.probes import Probe, Prober, agree, mask_for, tokens_for

_PLAIN = type(None), bool, int, float, str
_MOST_PAIRS = 16
_NOT_IN_NUMPY = (torch.bfloat16,)


class _Slot(NamedTuple):
    """Stands for a tensor among the arguments."""

    name: str
    dtype: torch.dtype


def _with_slots(value: Any, names: Mapping[int, str]) -> Any:
    if isinstance(value, Tensor):
        return _Slot(names[id(value)], value.dtype)
    return _mapped(functools.partial(_with_slots, names=names), value)


def _with_tensors(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if type(value) is _Slot:
        return tensors[value.name].to(value.dtype)
    return _mapped(functools.partial(_with_tensors, tensors=tensors), value)


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: function(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))([function(item) for item in value])
    return value


def _copied(value: Any) -> Any:
    """So that no two arguments are one tensor, which a program would take for granted."""
    if isinstance(value, Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return _mapped(_copied, value)


def _plain(result: Any) -> Any:
    """As NumPy and JSON can hold it."""
    if isinstance(result, Tensor):
        return result.float() if result.dtype in _NOT_IN_NUMPY else result
    if isinstance(result, Mapping) and all(isinstance(key, str) for key in result):
        return {key: _plain(item) for key, item in result.items()}
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)([_plain(item) for item in result])
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        return {field.name: _plain(getattr(result, field.name)) for field in dataclasses.fields(result)}
    if not isinstance(result, _PLAIN):
        keys = " with a key that is not a text" * isinstance(result, Mapping)
        raise NotExportable(f"its result has a {type(result).__name__}{keys}")
    return int(result) if isinstance(result, int) and not isinstance(result, bool) else result


def _forward(model: nn.Module, args: Any, kwargs: Any, tensors: Mapping[str, Tensor]) -> Any:
    return _plain(model(*_with_tensors(args, tensors), **_with_tensors(kwargs, tensors)))


def parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def without_cache(model: nn.Module) -> dict[str, Any]:
    takes_it = isinstance(model, PreTrainedModel) and (
        "use_cache" in parameters_of(model) or model.can_generate() or model.config.is_encoder_decoder
    )
    return {"use_cache": False} if takes_it else {}


def _signature(model: nn.Module) -> Signature:
    parameters = parameters_of(model).values()
    defaults = {p.name: plain_text(p.default) for p in parameters if not isinstance(p.default, Mapping)}
    defaults |= {name: plain_text(value) for name, value in without_cache(model).items()}
    if isinstance(model, PreTrainedModel) and model.config.return_dict:
        defaults["return_dict"] = plain_text(True)
    return Signature(
        [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)],
        [p.name for p in parameters if p.kind == p.KEYWORD_ONLY],
        next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None),
        {name: text for name, text in defaults.items() if text is not None},
    )


def _arrays(value: Any) -> Any:
    return _plain(value).numpy() if isinstance(value, Tensor) else _mapped(_arrays, value)


def _are_same(got: Any, wanted: Any, tolerance: float = 1e-3) -> bool:
    if isinstance(wanted, Tensor):
        got = torch.as_tensor(got)
        is_alike = (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        return is_alike and torch.allclose(got, wanted, tolerance, tolerance, equal_nan=True)
    if isinstance(wanted, dict):
        return _are_same([*got.values()], [*wanted.values()], tolerance)
    if isinstance(wanted, list | tuple):
        return all(_are_same(a, b, tolerance) for a, b in zip(got, wanted, strict=False))
    return True


class Forward:
    def __init__(self, model: Any, prober: Prober) -> None:
        self.model, self.prober, self.signature = model, prober, _signature(model)
        self.dtypes: dict[str, dict[str, None]] = {}
        self.originals: dict[tuple[str, torch.dtype], torch.dtype] = {}
        self.first_call: tuple[Any, Any, Any] | None = None

    def _add(self, args: Any, kwargs: Mapping[str, Any]) -> Variant:
        args, kwargs = _copied((args, kwargs))
        named = self.signature.bind(args, kwargs)
        function, given = self.signature.flatten(named, lambda _, value: isinstance(value, Tensor))
        names = {id(tensor): name for name, tensor in given.items()}
        # In one order, however they were given.
        order = {name: index for index, name in enumerate(parameters_of(self.model))}
        tensors = {
            name: _plain(given[name])
            for name in sorted(given, key=lambda n: order.get(n.split(".")[0], len(order)))
        }
        for name, tensor in given.items():
            if self.originals.setdefault((name, tensors[name].dtype), tensor.dtype) != tensor.dtype:
                raise NotExportable(
                    f"its examples give {name} as bfloat16 and as float32, which are one in NumPy"
                )
        fixed = {name: value for name, value in without_cache(self.model).items() if name not in named}
        call = functools.partial(
            _forward, self.model, _with_slots(args, names), _with_slots({**kwargs, **fixed}, names)
        )
        variant, result = self.prober.functions.call(function, call, tensors)
        for name, tensor in tensors.items():
            self.dtypes.setdefault(name, {})[str(tensor.numpy().dtype)] = None
        if fixed and not self.first_call:
            usual = self.model(*_copied(args), **_copied(kwargs))
            name, got = next(iter(result.items() if isinstance(result, dict) else enumerate(result)))
            if isinstance(got, Tensor) and not agree(self.model, got, usual[name]):
                raise Disagreement("its result changes with use_cache")
        self.first_call = self.first_call or (args, kwargs, result)
        return variant

    def _check_identity(self, args: Any, kwargs: Any) -> None:
        """Code can ask whether two arguments are one tensor, which a program cannot see."""
        given = self.signature.flatten(self.signature.bind(args, kwargs), lambda _, x: isinstance(x, Tensor))[
            1
        ]
        slots = _with_slots(
            (args, {**without_cache(self.model), **kwargs}), {id(x): name for name, x in given.items()}
        )
        pairs = itertools.combinations(given.items(), 2)
        alike = ((a, b, x) for (a, x), (b, y) in pairs if (x.shape, x.dtype) == (y.shape, y.dtype))
        for first, second, x in itertools.islice(alike, _MOST_PAIRS):
            try:
                one, two = (
                    _forward(self.model, slots[0], slots[1], given | {second: y}) for y in (x, x.clone())
                )
            except (RuntimeError, ValueError, IndexError, AssertionError):  # such values make no sense to it
                continue
            if not _are_same(_arrays(one), two, 0.05):
                raise NotExportable(f"its result depends on whether {first} and {second} are one tensor")

    def add_examples(self, examples: Iterable[Any]) -> None:
        for index, batch in enumerate(examples):
            if isinstance(batch, str) or not isinstance(batch, Mapping | Tensor | tuple | list):
                raise TypeError(
                    f"export: examples[{index}] must be a tensor, a tuple of arguments or a dict of "
                    f"keywords, got {type(batch).__name__}"
                )
            call: Any = (
                ((), batch)
                if isinstance(batch, Mapping)
                else ((batch,) if isinstance(batch, Tensor) else tuple(batch), {})
            )
            self._add(*call)
            self._check_identity(*_copied(call))
        if not self.first_call:
            raise ValueError("export: examples must have a batch, got none")

    def _text_inputs(self, mask: str | None, has_types: bool, probe: Probe) -> dict[str, Tensor]:
        inputs = {"input_ids": tokens_for(self.model, *probe[:2])}
        if mask:
            inputs["attention_mask"] = mask_for(mask, *probe[:2])
        if has_types:
            inputs["token_type_ids"] = torch.zeros(probe[:2], dtype=torch.long)
        if probe.other:
            inputs["decoder_input_ids"] = tokens_for(self.model, probe.batch, probe.other)
        return inputs

    def _add_text(self, mask: str | None, has_types: bool, others: tuple[int, ...]) -> None:
        def shapes(probe: Probe) -> tuple[list[Any], int]:
            decoder = [(probe.batch, probe.other)] if probe.other else []
            return [probe[:2]] * (1 + bool(mask) + has_types) + decoder, 0

        self.prober.cover(
            self.model, lambda probe: self._add((), self._text_inputs(mask, has_types, probe)), shapes, others
        )

    def _runs_without_decoder_inputs(self) -> bool:
        """As BART does, which shifts its inputs."""
        with contextlib.suppress(ValueError, TypeError, AttributeError, RuntimeError):
            return self.model(tokens_for(self.model, 2, 5), use_cache=False) is not None
        return False

    def add_usual(self, is_needed: bool) -> None:
        """What a tokenizer gives, with and without each of its optional parts."""
        config, parameters = self.model.config, parameters_of(self.model)
        size = getattr(config, "image_size", None)
        if self.model.main_input_name == "input_ids":
            has_types = "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 0
            others = (4, 1, 2) if config.is_encoder_decoder and "decoder_input_ids" in parameters else (0,)
            for types in (False, True) if has_types else (False,):
                for mask in (None, "none", "right", "left") if "attention_mask" in parameters else (None,):
                    self._add_text(mask, types, others)
                    if others[1:] and not types and self._runs_without_decoder_inputs():
                        self._add_text(mask, types, (0,))
        elif is_needed and self.model.main_input_name == "pixel_values" and type(size) is int:
            self._add(
                (torch.randn(2, getattr(config, "num_channels", 3), size, size).to(self.model.dtype),), {}
            )
        elif is_needed:
            raise ValueError(f"export: a model that takes {self.model.main_input_name} needs examples")

    def settings(self) -> dict[str, Any]:
        return {
            "signature": self.signature._asdict(),
            "inputs": {name: [*each] for name, each in self.dtypes.items()},
        }

    def check(self, loaded: Model) -> None:
        assert self.first_call
        args, kwargs, wanted = self.first_call
        if not _are_same(loaded(*_arrays(args), **_arrays(kwargs)), wanted):
            raise NotExportable("its files gave another result than its programs")
