"""JSON Schemas, as grammars, templates and the readers of calls need them."""

from __future__ import annotations

import functools
import json
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any

MOST_BYTES, MOST_DEPTH, _MOST_INLINED = 1 << 18, 64, 1024
# The keywords that hold schemas: one or a list of them, and some by name.
_LISTED = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"
_NAMED = "properties", "patternProperties", "$defs", "definitions"
# Those that llguidance enforces. By the specification, any other only annotates.
_FORMATS = "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"


def _depth(value: Any) -> int:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if parts is None else 1 + max(map(_depth, parts), default=0)


def checked(schema: dict[str, Any]) -> dict[str, Any]:
    if (depth := _depth(schema)) > MOST_DEPTH:
        raise ValueError(f"a schema may be nested {MOST_DEPTH} deep, got {depth}")
    if (size := len(json.dumps(schema))) > MOST_BYTES:
        raise ValueError(f"a schema may have {MOST_BYTES} bytes, got {size}")
    return schema


def _mapped(change: Callable[[Any], Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """With each schema directly inside it changed."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            result[key] = {name: change(own) for name, own in value.items()}
        elif key in _LISTED:
            result[key] = [*map(change, value)] if isinstance(value, list) else change(value)
    return result


def enforceable(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    if isinstance(least := schema.get("minProperties"), int) and least > max(
        len(schema.get("required", ())), 1
    ):
        raise ValueError("this server cannot honour the schema: a repeated key would count for minProperties")
    kept = {key: value for key, value in schema.items() if key != "format" or value in _FORMATS}
    listed = schema.get("properties")
    # Written with \u, such a key would pass for one that is not listed.
    if isinstance(listed, dict) and not "".join(listed).isascii() and "patternProperties" not in schema:
        kept.setdefault("additionalProperties", False)
    return _mapped(enforceable, kept)


def _target(root: Mapping[str, Any], reference: Any) -> dict[str, Any]:
    """Empty, which allows anything, unless it is within the root."""
    first, *keys = urllib.parse.unquote(str(reference)).split("/")
    found: Any = root if first == "#" else None
    for key in keys:
        found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def inlined(root: Mapping[str, Any]) -> dict[str, Any]:
    """With no references. Where one is within its own target, only the type is left."""
    count = 0

    def inline(outer: tuple[Any, ...], schema: Any) -> Any:
        nonlocal count
        if not isinstance(schema, dict):
            return schema
        own = {key: value for key, value in schema.items() if key not in ("$ref", "$defs", "definitions")}
        count += bool(outer)
        if count > _MOST_INLINED or len(outer) > MOST_DEPTH:
            raise ValueError(f"a tool's references may stand for {_MOST_INLINED} schemas, {MOST_DEPTH} deep")
        if "$ref" not in schema:
            return _mapped(functools.partial(inline, outer and (*outer, None)), own)
        target = _target(root, schema["$ref"])
        if schema["$ref"] in outer:
            return {"type": target.get("type", "object")} | inline(outer, own)
        return inline((*outer, schema["$ref"]), target) | inline(outer, own)

    return inline((), root)


def alternatives(root: Mapping[str, Any], schema: Any) -> Iterator[dict[str, Any]]:
    """It, and each schema that it refers to or is a choice among."""
    waiting, seen = [schema], set[int]()
    while waiting:
        if isinstance(own := waiting.pop(), dict) and own and id(own) not in seen:
            seen.add(id(own))
            yield own
            waiting += [_target(root, own["$ref"])] if "$ref" in own else []
            waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in own.get(key, ())]
