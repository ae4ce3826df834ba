"""Acts once a module has been imported, without importing it."""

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
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))
