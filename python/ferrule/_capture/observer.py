"""Tells a guard each line that a traced call is about to run."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ferrule._capture import bytecode, understood
from ferrule._capture.guard import Guard
from ferrule._capture.nodes import Abandon
from ferrule._capture.recorder import Recorder
from ferrule._capture.traced_int import TracedInt, make_plain
from ferrule._torch import private

_READ_ENVIRONMENT = vars(type(os.environ))["__getitem__"].__code__
_TO_RECORDER = torch.overrides.handle_torch_function.__code__
_FROM_LIST = importlib.import_module("importlib._bootstrap")._handle_fromlist.__code__
# A ModuleDict's methods that read one module, with the argument that names it; and those that read none.
_READS_ONE = {nn.ModuleDict.__getitem__.__code__: "key", nn.Module.__getattr__.__code__: "name"}
_READS_NONE = {
    getattr(nn.ModuleDict, name).__code__ for name in ("__contains__", "__len__", "__iter__", "keys")
}
_OVERRIDE_TEST = "has_torch_function"
_ENTER_INFERENCE = torch.inference_mode.__enter__.__code__


def _can_lose_mode(frame: FrameType) -> bool:
    """PyTorch's functions may be between asking for a mode and calling it."""
    home = str(frame.f_globals.get("__name__"))
    return not home.startswith("torch.") or home.startswith("torch.nn.modules.")


def _may_ask_type_of_size(frame: FrameType) -> bool:
    """`type` would show that a size which may vary is no `int`."""
    line = "type" in frame.f_code.co_names and bytecode.lines_of(frame.f_code).get(frame.f_lineno)
    if not line or ("type",) not in line.paths:
        return False
    values: list[Any] = [*map(frame.f_locals.get, line.variables)]
    values += [item for value in values if type(value) in (tuple, list, torch.Size) for item in value]
    return not {"shape", "size", "numel"}.isdisjoint(line.names) or TracedInt in map(type, values)


def _chooses_fast_path(frame: FrameType) -> bool:
    """PyTorch's attention and encoders leave their fast paths under a mode, for other strides and padding."""
    if _OVERRIDE_TEST not in frame.f_code.co_names or not str(frame.f_globals.get("__name__")).startswith(
        "torch.nn.modules."
    ):
        return False
    line = bytecode.lines_of(frame.f_code).get(frame.f_lineno)
    return line is not None and any(path[-1] == _OVERRIDE_TEST for path in line.paths)


class Observer:
    """A frame's trace function says how it is observed. One with none is passed over, with all it calls."""

    def __init__(self, guard: Guard, trace: Recorder, can_restart: Callable[[], bool]) -> None:
        self.guard, self.trace, self._can_restart = guard, trace, can_restart
        self.has_abandoned = False  # before anything had happened
        self._vetted, self._users = self._line_function(True), self._line_function(False)
        self._start: FrameType | None = None
        self._has_stopped = self._has_entered = False
        self._has_mode = True
        self._hides_mode = False  # for one line

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._start, other, self.trace.on_obstacle = sys._getframe(), sys.gettrace(), self._stop
        sys.settrace(self._on_call)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(other)
            self._start = self.trace.on_obstacle = self.trace.is_catching = None

    def _line_function(self, is_vetted: bool) -> Callable[..., Any]:
        guard, trace, seen = self.guard, self.trace, set[tuple[int, int]]()

        def on_event(frame: FrameType, event: str, value: Any) -> Any:
            if self._hides_mode:
                self._hides_mode = False
                trace.__enter__()  # type: ignore[no-untyped-call]
            if not trace.is_paused and not self._has_stopped:
                observe(frame, event, value)
            if self._has_stopped and self._has_mode and not trace.is_paused and _can_lose_mode(frame):
                self._has_mode = False
                private.remove_function_mode(trace)
            return on_event

        def observe(frame: FrameType, event: str, value: Any) -> None:
            place = id(frame.f_code), frame.f_lineno
            if place not in seen and not trace.obstacle:
                seen.add(place)
                self._note("line", guard.numbers[place[0]], place[1], is_vetted)
            if event == "exception" and value[0] is TypeError and TracedInt.__name__ in str(value[1]):
                trace.give_up("it needs a size as a plain integer")
                self._stop(is_forced=True)
            if trace.obstacle:
                self._stop()
            elif event == "line" and _chooses_fast_path(frame) and private.has_function_mode() == 1:
                self._hides_mode = True
                private.remove_function_mode(trace)
            elif not is_vetted and event == "line" and _may_ask_type_of_size(frame):
                trace.sizes.is_fixed = True
                make_plain(trace.sizes, self._frames())

        return on_event

    def _note(self, *note: Any) -> None:
        with self.trace.unrecorded():
            self.guard.note(*note)
        if self.guard.obstacle:
            self.trace.give_up(self.guard.obstacle)

    def _frames(self) -> list[FrameType]:
        """Those that are observed."""
        frames, frame = [], sys._getframe().f_back
        while frame and frame is not self._start:
            if frame.f_trace is self._users or frame.f_trace is self._vetted:
                frames.append(frame)
            frame = frame.f_back
        return frames

    def _has_handlers(self) -> bool:
        """Whether an exception would now run users' code."""
        return self._has_entered or any(
            f.f_trace is self._users and bytecode.catches(f.f_code) for f in self._frames()
        )

    def _stop(self, is_forced: bool = False) -> None:
        """At an obstacle. The call starts again if it has done nothing, and would do nothing as it leaves."""
        if self._has_stopped:
            return
        self._has_stopped = True
        with self.trace.unrecorded():
            if (is_forced or not self._has_handlers()) and self._can_restart():
                self.has_abandoned = True
                raise Abandon(self.trace.obstacle)
            make_plain(self.trace.sizes, self._frames())
        self.trace.go_on_unrecorded()

    def _on_call(self, frame: FrameType, event: str, value: Any) -> Any:
        caller, code, guard = frame.f_back, frame.f_code, self.guard
        how = self._users if caller is self._start else caller and caller.f_trace
        if how is not self._vetted and how is not self._users:
            # Users' code is observed even if what calls it is not.
            if id(code) not in guard.functions or not understood.is_users(
                str(frame.f_globals.get("__name__"))
            ):
                return None
            how = self._users
        if self._has_stopped or self.trace.is_paused:
            return None
        home = frame.f_globals.get("__name__")
        home = home if type(home) is str else ""
        if home == "copy" and how is self._users:
            self._note("copy")
        if id(code) in understood.UNOBSERVED:
            self._on_unobserved(frame, code)
            return None
        if (
            f"{home}.".startswith(understood.UNOBSERVED_HOMES)
            or understood.is_operator_module(frame.f_globals)
            or (how is self._vetted and home.startswith(understood.UNOBSERVED_FOR_LIBRARIES))
            or code is _FROM_LIST
            or id(code) in guard.unobserved
        ):
            return None
        if id(code) not in guard.functions:  # perhaps a finalizer or a signal's handler, so it must go on
            self.trace.give_up(f"it runs {home}.{code.co_name}, which the guard cannot reach")
            return None
        if code is _ENTER_INFERENCE and self.trace.in_inference_mode:  # whose end would turn it off again
            self.trace.give_up("it sets inference mode")
        if guard.lazy_dicts and home.startswith("torch.nn.modules") and code not in _READS_NONE:
            self._on_module_method(frame)
        is_vetted = understood.is_librarys(home) or (how is self._vetted and understood.is_standard(home))
        self._has_entered |= not is_vetted and code.co_name == "__enter__"
        if self._has_entered or (not is_vetted and bytecode.catches(code)):
            self.trace.is_catching = self._has_handlers
        return (self._vetted if is_vetted else self._users)(frame, event, value)

    def _on_unobserved(self, frame: FrameType, code: CodeType) -> None:
        if code is _READ_ENVIRONMENT and type(name := frame.f_locals["key"]) is str:
            self._note("environment", name)
        elif code is _TO_RECORDER and frame.f_back and id(frame.f_back.f_code) in self.guard.functions:
            self._note("body", self.guard.numbers[id(frame.f_back.f_code)])
        elif names := understood.UNOBSERVED[id(code)]:
            self._note("names", *names)

    def _on_module_method(self, frame: FrameType) -> None:
        variables = frame.f_locals
        if id(table := variables.get("self")) in self.guard.lazy_dicts:
            key = variables.get(_READS_ONE.get(frame.f_code, ""))
            self._note("child", self.guard.numbers[id(table)], key if type(key) is str else None)
