"""What torch.compile needs to know about declared operators. Nothing here imports Dynamo or Inductor."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch.compiler.config

from ferrule import _private
from ferrule._definition import Definition
from ferrule._imports import after_import
from ferrule._reference import conform
from ferrule._values import check_shapes

_definitions: dict[_private.OpOverload, Definition] = {}
_inlined: set[_private.OpOverload] = set()
_tag = ""


def tag_caches() -> None:
    """Inductor's disk caches know an operator only by name, so their key gets a digest of the declarations.
    Fake kernels call this too, since a program may have set its own tag after loading."""
    current = torch.compiler.config.cache_key_tag
    if _tag not in current:
        torch.compiler.config.cache_key_tag = re.sub(r"\+ferrule-[0-9a-f]+", "", current) + _tag


def _decomposition(definition: Definition) -> Callable[..., Any]:
    def inline(*args: Any, **kwargs: Any) -> Any:
        signature = definition.signature
        values = signature.bind(args, kwargs)
        check_shapes(definition.native, signature.arguments, values)
        assert definition.reference
        return signature.pack(
            conform(definition, values, signature.unpack(definition.call(definition.reference, values)))
        )

    return inline


def _update_inlining() -> None:
    for op, definition in list(_definitions.items()):
        if definition.inline or op in _inlined:
            _private.set_inductor_decomposition(op, _decomposition(definition) if definition.inline else None)
            _inlined.add(op)


def declare(operators: Sequence[tuple[_private.OpOverload, Definition]], stale: bool) -> None:
    global _tag
    _definitions.update(operators)
    digests = sorted(f"{definition.name}={definition.digest}" for definition in _definitions.values())
    _tag = "+ferrule-" + hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]
    tag_caches()
    if _private.INDUCTOR in sys.modules:
        _update_inlining()
    if stale:
        _private.reset_dynamo()


def _out_variant(op: Any) -> _private.OpOverload | None:
    """The generated overload of an operator that has one result and writes nothing else."""
    definition = _definitions.get(op)
    if definition and definition.describe and len(definition.signature.results) == 1:
        out = _private.find_operator(definition.name + ("_out" if "." in definition.name else ".out"))
        if out in _definitions and _definitions[out].base == definition.name and torch.Tag.out in out.tags:
            return out
    return None


def _prepare_inductor() -> None:
    _private.steer_out_variants(_definitions.__contains__, _out_variant)
    _private.keep_storage_offsets()
    _private.rebase_input_views()
    _update_inlining()


after_import(_private.INDUCTOR, _prepare_inductor)
