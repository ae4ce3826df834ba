"""What torch.compile needs to know about declared operators. Nothing here imports Dynamo or Inductor."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.compiler.config

from ferrule._build.paths import COPY
from ferrule._runtime.imports import after_import
from ferrule._torch import digests, inductor, private
from ferrule._torch.definition import Definition
from ferrule._torch.encoding import check_shapes
from ferrule._torch.reference import conform

_definitions: dict[private.OpOverload, Definition] = {}
_inlined: set[private.OpOverload] = set()
_digest = 0  # of all the definitions


def tag_caches() -> None:
    """Inductor's disk caches know an operator only by name, so their key gets a digest of the declarations.
    Fake kernels call this too, since a program may have set its own tag after loading."""
    current, tag = torch.compiler.config.cache_key_tag, f"+ferrule{COPY}-{_digest:016x}"
    if tag not in current:
        torch.compiler.config.cache_key_tag = re.sub(rf"\+ferrule{COPY}-[0-9a-f]+", "", current) + tag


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


def _update_inlining(operators: Iterable[tuple[private.OpOverload, Definition]]) -> None:
    for op, definition in operators:
        if definition.inline or op in _inlined:
            inlines = definition.inline and not definition.is_overridden
            inductor.set_decomposition(op, _decomposition(definition) if inlines else None)
            _inlined.add(op)


def _number(definition: Definition | None) -> int:
    text = definition and f"{definition.name} {definition.digest} {digests.of_ferrule()}"
    return int(hashlib.sha256(text.encode()).hexdigest()[:16], 16) if text else 0


def declare(operators: Sequence[tuple[private.OpOverload, Definition]], stale: bool) -> None:
    global _digest
    for op, definition in operators:
        _digest ^= _number(_definitions.get(op)) ^ _number(definition)
        _definitions[op] = definition
    tag_caches()
    if inductor.MODULE in sys.modules:
        _update_inlining(operators)
    if stale:
        private.reset_dynamo()


def _out_variant(op: Any) -> private.OpOverload | None:
    """The generated overload of an operator that has one result and writes nothing else."""
    definition = _definitions.get(op)
    if not definition or definition.is_overridden:
        return None
    if definition.describe and len(definition.signature.results) == 1:
        out = private.find_operator(definition.name + ("_out" if "." in definition.name else ".out"))
        if out in _definitions and _definitions[out].base == definition.name and torch.Tag.out in out.tags:
            return out
    return None


def _prepare_inductor() -> None:
    inductor.steer_out_variants(_definitions.__contains__, _out_variant)
    inductor.keep_storage_offsets()
    inductor.rebase_input_views()
    _update_inlining(list(_definitions.items()))


after_import(inductor.MODULE, _prepare_inductor)
after_import(inductor.PASSES, inductor.restore_written_copies)
