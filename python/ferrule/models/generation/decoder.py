"""A model in PyTorch as the engine's decoder. src/hosts/torch/decoder.c runs the programs that this binds."""

from __future__ import annotations

import ctypes as c
import functools
import zlib
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from ferrule._capture.arguments import Arguments
from ferrule._capture.replay import OneProgram, Replay
from ferrule._run import engine
from ferrule._runtime import abi, engine_abi
from ferrule._runtime.callbacks import Callback
from ferrule._torch import bridge, encoding, private
from ferrule.models.caches import paging
from ferrule.models.forward import captured_of
from ferrule.models.generation import step
from ferrule.models.weights.packed import PackedModule, PackedParameter

_MOST_BOUND = 8


class _Bound(c.Structure):
    _fields_ = (
        ("program", c.c_void_p),
        ("input_count", c.c_int64),
        ("number_count", c.c_int64),
        ("inputs", c.POINTER(abi.Tensor)),
        ("arguments", c.POINTER(c.c_int64)),
        ("numbers", c.POINTER(c.c_int64)),
    )


class _Data(c.Structure):
    _fields_ = (
        ("in_python", c.c_void_p),
        ("vocabulary", c.c_int64),
        ("count", c.c_int64),
        ("programs", c.POINTER(_Bound)),
    )


def _integers(values: Any) -> Any:
    return (c.c_int64 * len(values))(*values)


def _tensor(t: Tensor | int) -> abi.Tensor:
    if isinstance(t, int):
        return abi.Tensor()
    sizes, strides = _integers(t.shape), _integers(t.stride())
    return abi.Tensor(t.data_ptr(), encoding.dtype_number(t.dtype), t.ndim, sizes, strides, (0, -1))


def _bound(one: OneProgram, places: list[int]) -> _Bound:
    """`places` are those of its arguments in fr_batch_arguments."""
    inputs = (abi.Tensor * len(one.inputs))(*map(_tensor, one.inputs))
    arguments = [places[x] if isinstance(x, int) else -1 for x in one.inputs]
    numbers = [n if isinstance(n, int) else ~(2 * places[n[0]] + n[1]) for n in one.numbers]
    return _Bound(
        one.program.address, len(inputs), len(numbers), inputs, _integers(arguments), _integers(numbers)
    )


def _weights_of(model: Any) -> list[Any]:
    """An edit through `.data` leaves no version behind, so a tensor that allows one is also summed."""
    plain = [p for p in model.parameters() if type(p) is not PackedParameter]
    plain += [b for m in model.modules() if not isinstance(m, PackedModule) for b in m.buffers(recurse=False)]
    sums = ((t.abs() if t.is_complex() else t).sum(-1, dtype=torch.float32).numpy().tobytes() for t in plain)
    return [*((t.data_ptr(), private.version(t)) for t in (*plain, *model.buffers())), *map(zlib.crc32, sums)]


class _Step:
    """What Python does. It is apart from the Decoder so that dropping that frees the pages at once."""

    def __init__(self, model: Any, layout: step.Layout) -> None:
        self.model, self.layout, self.data = model, layout, _Data(vocabulary=layout.vocabulary)
        self.primed_for: step.Adapters | None = None
        self.pages: paging.Pages | None = None
        self.adapters: step.Adapters = ()
        self.bound: list[tuple[Replay, OneProgram, _Bound]] = []
        self.replay: Replay | None = None  # the first since the model last changed
        self.is_opaque = False  # a step has run as the model's own code, of which nothing is known
        self.python_steps = 0

    def bind(self, bound: list[tuple[Replay, OneProgram, _Bound]]) -> None:
        self.data.count = 0
        self.data.programs, self.bound = (_Bound * len(bound))(*(native for *_, native in bound)), bound
        self.data.count = len(bound)

    def _run(self, rows: dict[str, Tensor], pages: paging.Pages | None) -> tuple[Tensor, tuple[Any, ...]]:
        arguments = self.layout.taken(rows, self.adapters), pages, self.adapters
        function: Any = functools.partial(step.logits_of, self.model)
        captured = captured_of(self.model)
        return captured(self.model, function, arguments, {}) if captured else function(*arguments), arguments

    def _prime(self) -> None:
        """A trace is checked on its own batch. One of a few odd tokens can fail that check by rounding alone,
        and whether a request runs as a program must not depend on which came first."""
        if self.primed_for != self.adapters:
            self._run(
                step.sample_rows(self.layout.vocabulary),
                self.layout.new_pages(2, step.SAMPLE_ROWS, 2),
            )
            self.primed_for = self.adapters

    @torch.no_grad()
    def __call__(self, batch: engine_abi.Batch) -> None:
        self._prime()
        lists = {
            name: engine.array_at(getattr(batch, name), numpy.int64, *shape)
            for name, shape in batch.shapes().items()
        }
        logits, arguments = self._run(
            {name: torch.from_numpy(array.copy()) for name, array in lists.items()}, self.pages
        )
        self.logits, captured = logits.contiguous(), captured_of(self.model)
        self.python_steps += 1
        if self.logits.shape[1:] != (batch.wanted_count, self.data.vocabulary):
            raise RuntimeError(
                f"the model's logits must have {self.data.vocabulary} columns, got {[*self.logits.shape]}"
            )
        # Another thread's call may have come between, so the replay is looked up and not taken from `latest`.
        given = Arguments(arguments, {})
        replay = captured.replay_for(given) if captured else None
        self.replay, self.is_opaque = self.replay or replay, self.is_opaque or not replay
        if (
            replay
            and all(replay is not other for other, *_ in self.bound)
            and (one := replay.as_one_program(given))
        ):
            places = [*map([*lists].index, arguments[0])]
            self.bind([(replay, one, _bound(one, places)), *self.bound][:_MOST_BOUND])
        batch.logits = self.logits.data_ptr()


class Decoder(engine.Decoder):
    host = bridge.lib.fr_torch_host()
    agree: Callable[[bool], bool] = bool  # ranks must all forget their prefixes if one does

    def __init__(
        self,
        model: Any,
        layout: step.Layout,
        page_size: int,
        page_count: int = 0,
        context: int = 0,
        states: int = 0,
    ) -> None:
        """With a `page_count` it has pages, and watches the weights for the sake of their prefixes."""
        self.layout, self._step = layout, _Step(model, layout)
        self._callback, self._weights = Callback(engine_abi.Batch, self._step), list[Any]()
        self._step.data.in_python = c.cast(self._callback.native, c.c_void_p)
        function, data = c.cast(bridge.lib.fr_torch_step, c.c_void_p), c.addressof(self._step.data)
        self.native = engine_abi.Decoder(
            function,
            data,
            layout.vocabulary,
            context,
            page_size,
            page_count,
            layout.window,
            states if layout.states else 0,
        )
        self.use(layout.new_pages(page_count, page_size, states) if page_count else None)

    def use(self, pages: paging.Pages | None, adapters: step.Adapters = ()) -> None:
        self._step.bind([])
        self._step.pages, self._step.adapters = pages, adapters

    def choose_among(self, adapters: step.Adapters) -> None:
        if adapters != self._step.adapters:
            self.use(self._step.pages, adapters)

    @property
    def python_steps(self) -> int:
        return self._step.python_steps

    def is_as_traced(self) -> bool:
        replay = self._step.replay
        return replay is not None and not self._step.is_opaque and replay.is_current()

    def is_stale(self) -> bool:
        """Whether the model is no longer the one of a program that has run."""
        own = self._step
        replays = {replay: None for replay in (own.replay, *(replay for replay, *_ in own.bound)) if replay}
        return not all(replay.is_current() for replay in replays)

    def has_changed(self, has_arrivals: bool) -> bool:
        own, has_changed = self._step, self.is_stale()
        if has_changed or (has_arrivals and own.is_opaque):
            own.bind([])
            own.replay, own.is_opaque, has_changed = None, False, True
        if has_arrivals and self.native.page_count:
            before, self._weights = self._weights, _weights_of(own.model)
            has_changed |= before != self._weights
        if has_changed := self.agree(has_changed):
            own.primed_for = None
        return has_changed

    def after_run(self) -> None:
        bridge.raise_cause()
        self._callback.raise_interruption()

    def take_error(self) -> BaseException | None:
        return self._callback.take_error()
