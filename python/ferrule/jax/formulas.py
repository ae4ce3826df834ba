"""Which of the formulas that were written for PyTorch mean the same in JAX."""

from __future__ import annotations

import ast
from collections.abc import Collection


def is_portable(text: str, tensors: Collection[str], operators: Collection[str]) -> bool:
    """Whether it only passes tensors to these operators. Any other use follows PyTorch's own rules."""

    def is_plain(node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return name not in (*tensors, *operators, "torch")
            case ast.Attribute(ast.Name(name), "shape" | "dtype" | "ndim"):
                return name in tensors
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return True
        return not isinstance(node, ast.Attribute) and all(map(is_plain, ast.iter_child_nodes(node)))

    def passes(node: ast.AST) -> bool:
        match node:
            case ast.Name(name) if name in tensors:
                return True
            case ast.Tuple(items) | ast.List(items):
                return all(map(passes, items))
            case ast.Call(ast.Attribute(ast.Name() as function, overload), given, keywords) if (
                overload != "out"
            ):
                return function.id in operators and passes(ast.Call(function, given, keywords))
            case ast.Call(ast.Name(name), given, keywords) if name in operators:
                named = [keyword.value for keyword in keywords]
                return all(map(passes, [*given, *named])) and all(k.arg != "out" for k in keywords)
            case ast.Subscript(ast.Call() as inner, ast.Constant(int())) | ast.Starred(inner):
                return passes(inner)
            case ast.IfExp(test, first, second):
                return is_plain(test) and passes(first) and passes(second)
        return is_plain(node)

    return passes(ast.parse(text, mode="eval").body)
