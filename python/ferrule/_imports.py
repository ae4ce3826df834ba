"""Hooks in Python's import system: to act once a module is imported, and to explain one that is missing."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name = name
        self.action: Callable[[], object] | None = action
        self.searching = threading.local()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.action is None or getattr(self.searching, "now", False):
            return None
        self.searching.now = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching.now = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self.name and self.action:
                    action, self.action = self.action, None
                    action()

            loader.exec_module = execute_then_act
        return spec


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _NewerAbi:
    """Last among the finders, so it sees only the ABI modules that this release does not have."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        version = name.removeprefix("ferrule._abi")
        if version != name and version.isdecimal():
            from ferrule._load import too_new

            raise ImportError(too_new("this library", int(version)), name=name)


def explain_newer_abis() -> None:
    sys.meta_path.append(_NewerAbi())
