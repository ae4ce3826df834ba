"""Watches modules' hooks by what they do, since PEFT makes the same ones anew for each call."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from ferrule._capture.facts import Facts, Items, Table
from ferrule._torch import private


def described(module: nn.Module) -> list[Any]:
    return [
        (
            hook.func,
            hook.args,
            [(k, (*v,) if type(v) is list else v) for k, v in hook.keywords.items()],
            *form,
        )
        if type(hook) is functools.partial
        else (hook, *form)
        for hook, *form in private.described_forward_hooks(module)
    ]


class Hooks:
    def __init__(self) -> None:
        self.modules: list[tuple[nn.Module, list[Any]]] = []  # each with its hooks as they were described
        self._latest: Facts | None = None  # of the very objects that last did the same

    def add(self, module: nn.Module, hooks: list[Any]) -> None:
        self.modules.append((module, hooks))
        self._latest = None

    def are_same(self) -> bool:
        if not self.modules or (self._latest and self._latest.hold()):
            return True
        latest, lists = Facts(), dict[int, list[Any]]()
        for module, before in self.modules:
            if described(module) != before:
                return False
            latest.all += (Table(vars(module)[name]) for name in private.FORWARD_HOOK_TABLES)
            for hook, *_ in private.described_forward_hooks(module):
                if type(hook) is functools.partial:
                    latest.all.append(Table(hook.keywords))
                    lists |= {id(value): value for value in hook.keywords.values() if type(value) is list}
        latest.all += (Items(value, list) for value in lists.values())
        latest.close()
        self._latest = latest
        return True
