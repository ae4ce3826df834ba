"""`ferrule diff`: what a new release breaks. A contract that is not plainly as wide counts as a break."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferrule._runtime import abi
from ferrule._runtime.library import Built
from ferrule._torch.signature import Signature

_WORD = re.compile(r"""("[^"]*"|'[^']*')|\b[A-Za-z_]\w*|\s+""")


class _Release:
    """Of one operator."""

    def __init__(self, native: abi.Op, entry: dict[str, Any]) -> None:
        self.native, self.entry, self.signature = native, entry, Signature(native)
        self.arguments = {p.name: p for p in self.signature.arguments}
        self.numbers: dict[str, int] = {}  # a contract may rename its own names
        self.patterns = {
            p["name"]: self.plain(p["pattern"] or "") for p in entry["arguments"] if p["pattern"]
        }
        self.results = [self.plain(p["pattern"] or "") for p in entry["results"]]
        self.constants = entry.get("constants", ())
        self.clauses = {self.plain(c["text"]): c["text"] for c in entry["clauses"]}

    def plain(self, text: str) -> str:
        def word(found: re.Match[str]) -> str:
            facts = self.entry["names"].get(found[0])
            if found[1] or not facts or found[0] in self.arguments:
                return found[0].strip() or (
                    " " if re.fullmatch(r"\w\s+\w", text[found.start() - 1 : found.end() + 1]) else ""
                )
            if facts["text"] and facts["text"] != found[0]:
                return f"({self.plain(facts['text'])})"
            return f"#{self.numbers.setdefault(found[0], len(self.numbers))}"

        return _WORD.sub(word, text)

    def spelled(self, text: str | None) -> str | None:
        """With the values of its names, which may be all that has changed."""
        names = self.entry["names"]
        used = dict.fromkeys(word for word in re.findall(r"\w+", text or "") if word in names)
        lets = [f"{name} = {names[name]['text']}" for name in used if names[name]["text"] not in (None, name)]
        return f"{text} with {' and '.join(lets)}" if lets else text

    def dtypes(self, number: int) -> set[str]:
        """Of a dtype variable. Empty for any."""
        name = next((name for name, own in self.numbers.items() if own == number), None)
        return {*map(self.plain, self.entry["names"][name]["choices"])} if name else set()

    @property
    def gradients(self) -> set[str]:
        return {name for f in self.entry.get("backward", ()) if f["text"] != "None" for name in f["inputs"]}

    def runs_on(self, device: int) -> bool:
        return bool(self.native.kernels[device] or self.native.kernels[-1] or self.entry.get("has_reference"))


def _of_schemas(old: Any, new: Any) -> Iterator[str]:
    def kind(p: Any) -> str:
        return str(p.real_type).replace("SymInt", "int") + (
            "(a!)" if p.alias_info and p.alias_info.is_write else ""
        )

    now = {p.name: (i, p) for i, p in enumerate(new.arguments)}
    for index, was in enumerate(old.arguments):
        place, p = now.pop(was.name, (None, None))
        if p is None:
            yield f"the argument {was.name} is gone"
        elif not was.kwarg_only and (p.kwarg_only or place != index):
            yield f"{was.name} is no longer argument {index + 1}"
        elif kind(p) not in (kind(was), f"Optional[{kind(was)}]"):
            yield f"{was.name} was {kind(was)}, and is {kind(p)}"
        elif was.has_default_value() and (not p.has_default_value() or p.default_value != was.default_value):
            yield f"{was.name} no longer defaults to {was.default_value!r}"
    yield from (
        f"the new argument {name} has no default" for name, (_, p) in now.items() if not p.has_default_value()
    )
    before, after = (", ".join(map(kind, schema.returns)) for schema in (old, new))
    if before != after:
        yield f"it returned ({before}), and returns ({after})"


def _of_contracts(old: _Release, new: _Release) -> Iterator[str]:
    was, now = (
        {p["name"]: each.spelled(p["pattern"]) for p in each.entry["arguments"]} for each in (old, new)
    )
    for name, pattern in new.patterns.items():
        if name in was and old.patterns.get(name) != pattern:
            yield f"{name} was {was[name] or 'any tensor'}, and must be {now[name]}"
    for name, p in new.arguments.items():
        before = old.arguments.get(name)
        if before and p.flags & abi.NOCOPY and not (before.flags & abi.NOCOPY and before.layout == p.layout):
            yield f"{name} may now be refused for its layout"
    for name, number in new.numbers.items():
        if new.entry["names"][name]["type"] == "d" and (choices := new.dtypes(number)):
            lost = old.dtypes(number) - choices if old.dtypes(number) else {"every dtype"}
            if lost and number in old.numbers.values():
                yield f"{name} no longer takes {', '.join(sorted(lost))}"
    for index, (given, after) in enumerate(zip(old.results, new.results, strict=False)):
        first, second = (each.entry["results"][index] for each in (old, new))
        if given and given != after:
            pattern = new.spelled(second["pattern"]) or "not described"
            yield f"its result {second['name']} was {old.spelled(first['pattern'])}, and is {pattern}"
        elif first.get("strides") and old.plain(first["strides"]) != new.plain(second.get("strides", "")):
            yield f"its result {second['name']} was {first['strides']}, and is {second.get('strides')}"
        for key in ("if", "times"):
            if first.get(key) and old.plain(first[key]) != new.plain(second.get(key) or ""):
                rule = f"{key} {new.spelled(second[key])}" if second.get(key) else "otherwise"
                yield f"its result {second['name']} came {key} {old.spelled(first[key])}, and comes {rule}"
        if first["name"] not in old.constants and second["name"] in new.constants:
            yield f"its result {second['name']} no longer has a gradient"
    defaults = {
        p.name: p.default_value for p in new.signature.schema.arguments if p.name not in old.arguments
    }
    for clause, text in new.clauses.items():
        if clause not in old.clauses and not _holds_by_default(text, defaults):
            yield f"it now requires {text}"


def _holds_by_default(clause: str, defaults: dict[str, Any]) -> bool:
    """Of a clause on new arguments alone."""
    functions = {function.__name__: function for function in (len, min, max, sum)}
    try:
        return bool(eval(clause, {"__builtins__": functions}, defaults))
    except TypeError:  # a clause that needs an absent optional is skipped
        return any(defaults.get(word, 0) is None for word in re.findall(r"\w+", clause))
    except (NameError, ArithmeticError, LookupError, AttributeError):
        return False


def _of_operator(old: _Release, new: _Release) -> Iterator[str]:
    yield from _of_schemas(old.signature.schema, new.signature.schema)
    yield from _of_contracts(old, new)
    if not new.entry.get("defined_by"):
        for device, key in enumerate(abi.BACKENDS[:-1]):
            if old.runs_on(device) and not new.runs_on(device):
                yield f"it no longer runs on {key}"
    yield from (f"{name} no longer has a gradient" for name in sorted(old.gradients - new.gradients))
    for name in sorted({*old.entry.get("numbers", ())} - {*new.entry.get("numbers", ())}):
        yield f"{name} no longer takes a number"
    if old.entry.get("autocast", new.entry.get("autocast")) != new.entry.get("autocast"):
        yield "it is cast differently under autocast"
    if old.native.flags & ~new.native.flags & abi.MIXED_DEVICES:
        yield "it no longer takes tensors on different devices"
    if old.entry["out"] and not new.entry["out"]:
        yield "it no longer takes out="


def _read(folder: Path) -> dict[str, _Release]:
    description = json.loads((folder / "library.json").read_bytes())
    natives = Built(folder, f"lib{description['name']}_ops.so").ops
    entries = [e for e in description["ops"] if any(natives[e["name"]].kernels) or not e.get("optional")]
    return {entry["name"]: _Release(natives[entry["name"]], entry) for entry in entries}


def diff(old_folder: Path, new_folder: Path) -> bool:
    """Prints the differences, and gives whether any is a break."""
    old, new = _read(old_folder), _read(new_folder)
    breaks = [
        f"{name}: {text}"
        for name, was in old.items()
        for text in (_of_operator(was, new[name]) if name in new else ["it is gone"])
    ]
    for line in (
        *(f"BREAKS {text}" for text in breaks),
        *(f"adds   {name}" for name in new if name not in old),
    ):
        print(line)
    print(f"{len(breaks)} break{'s' * (len(breaks) != 1)} in {len(old)} operator{'s' * (len(old) != 1)}")
    return bool(breaks)
