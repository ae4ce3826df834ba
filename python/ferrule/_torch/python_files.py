"""The Python that a library ships: its references, fakes and layers."""

from __future__ import annotations

import ast
import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ferrule._build.paths import COPY, PACKAGE
from ferrule._torch import digests
from ferrule._torch.definition import Function, LazyFunction


class _Redirect(ast.NodeTransformer):
    """Points a file at its library's new namespace, and at the copy of Ferrule that runs it."""

    def __init__(self, namespaces: dict[str, str]) -> None:
        self.namespaces = namespaces

    def getattr(self, holder: Any, name: str, /, *default: Any) -> Any:
        """The file's own, since it may have torch.ops under any name."""
        return getattr(holder, self.namespaces.get(name, name) if holder is torch.ops else name, *default)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr not in self.namespaces or not isinstance(node.ctx, ast.Load):
            return node
        if ast.unparse(node.value) == "torch.ops":
            node.attr = self.namespaces[node.attr]
            return node
        return ast.copy_location(
            ast.Call(ast.Name("getattr", ast.Load()), [node.value, ast.Constant(node.attr)], []), node
        )

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for alias in node.names:
            if alias.name == "ferrule":
                alias.name, alias.asname = PACKAGE, alias.asname or alias.name
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        for alias in node.names if node.module == "torch.ops" else ():
            alias.name, alias.asname = self.namespaces.get(alias.name, alias.name), alias.asname or alias.name
        node.module = PACKAGE if node.module == "ferrule" else node.module
        return node


class PythonFile:
    """It is read at once, in case the folder changes, and run on first use."""

    def __init__(self, path: Path, namespaces: dict[str, str]) -> None:
        self.path, self.source, self.namespaces = path, path.read_bytes(), namespaces

    @functools.cached_property
    def digest(self) -> str:
        return digests.of_source(self.source)

    @functools.cached_property
    def module(self) -> ModuleType:
        module = ModuleType("_".join([f"_ferrule{COPY}_reference", self.digest, *self.namespaces.values()]))
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module
        tree = ast.parse(self.source, self.path)
        if COPY or self.namespaces:
            redirect = _Redirect(self.namespaces)
            ast.fix_missing_locations(redirect.visit(tree))
            vars(module).update({"getattr": redirect.getattr} if self.namespaces else {})
        exec(compile(tree, self.path, "exec", dont_inherit=True), vars(module))
        return module

    def function(self, name: str) -> Function:
        return LazyFunction(lambda: getattr(self.module, name))

    def parameters(self, name: str) -> tuple[str, ...]:
        """Of a function, without running the file."""
        for node in reversed(ast.parse(self.source, self.path).body):
            if isinstance(node, ast.FunctionDef) and node.name == name:
                given = node.args
                if not (given.vararg or given.kwarg or given.kwonlyargs):
                    return tuple(own.arg for own in (*given.posonlyargs, *given.args))
        raise RuntimeError(f"{name} must be a `def` at the top of its file, with only plain parameters")
