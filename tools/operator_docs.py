"""Writes docs/operators.md from the built-in library. With --check, fails if that page is stale."""

from __future__ import annotations

import argparse
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch  # noqa: F401  (first, since importing it loads the built-in library)

import ferrule
from ferrule._build import paths
from ferrule._runtime import abi
from ferrule._torch import registry

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/operators.md"
UPSTREAM = Path(__file__).with_name("upstream_names.md")

Entry = dict[str, Any]

_TITLES = {"lora": "LoRA"}
_LAYOUTS = ("", " dense_last", " channels_last", " strided")  # as fr_layout numbers them
_INTRODUCTION = """\
<!-- `make docs` writes this page from the manifests in ops/ and from tools/upstream_names.md. -->

# Built-in operators

Each operator is `ferrule.ops.NAME`, and also `torch.ops.ferrule.NAME`. A tensor marked `(a!)` is written
in place. Tensors are given as [patterns](manifest.md#patterns): a dtype, sizes and, for an argument, the
layout that needs no copy, which is contiguous if none is named. A call that breaks a pattern or a
[clause](manifest.md#expressions) raises before anything is written. Other projects' names for these
operators are [at the end](#upstream-names)."""


def text(words: str) -> str:
    """Escapes all that Markdown would act on, except `code`."""
    parts = re.split(r"(`[^`]+`)", " ".join(words.split()))
    special = r"[\\`*<>|~$&]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]"
    parts[::2] = [re.sub(special, r"\\\g<0>", part) for part in parts[::2]]
    return re.sub(r"^(\d+(?=[.)] )|(?=[-+#=]))", r"\1\\", "".join(parts))


def code(words: str) -> str:
    return f"`{' '.join(words.split())}`"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in line) + " |" for line in lines
    )


def paragraphs(doc: str, arguments: list[str]) -> Iterator[str]:
    """A line that starts with arguments and a colon begins an item of a list."""
    name = f"(?:{'|'.join(arguments)})"
    for paragraph in doc.strip().split("\n\n") if doc.strip() else []:
        before, *items = re.split(rf"^({name}(?:, {name})*): ", paragraph, flags=re.MULTILINE)
        if before:
            yield text(before)
        if items:
            pairs = zip(items[::2], items[1::2], strict=True)
            yield "\n".join(f"- {code(names)}: {text(meaning)}" for names, meaning in pairs)


def wrapped(schema: str, width: int = 110) -> str:
    lines = [""]
    for piece in re.split(r"(?<=,) (?![^\[]*\])", schema):
        if lines[-1] and len(lines[-1]) + len(piece) >= width:
            lines.append("   ")
        lines[-1] += f" {piece}" if lines[-1] else piece
    return "\n".join(lines)


def contract(entry: Entry, native: abi.Op) -> Iterator[str]:
    named = [
        (p["name"], p["pattern"] + _LAYOUTS[param.layout] + (" nocopy" if param.flags & abi.NOCOPY else ""))
        for p, param in zip(entry["arguments"], native.arguments[: native.argument_count], strict=True)
        if p["pattern"]
    ]
    named += [(p["name"], p["pattern"]) for p in entry["results"] if p["pattern"]]
    rows = [
        [", ".join(code(name) for name, _ in group), code(pattern)]
        for pattern, group in itertools.groupby(named, lambda pair: pair[1])
    ]
    if rows:
        yield table(["Tensor", "Pattern"], rows)
    facts = []
    for name, bound in entry["names"].items():
        if bound["text"]:
            facts.append(f"- {code(name)} comes from {code(bound['text'])}.")
        elif bound["type"] == "d" and bound["choices"]:
            facts.append(f"- {code(name)} is one of {', '.join(map(code, bound['choices']))}.")
        elif bound["type"] == "d" and all(name != p["name"] for p in entry["arguments"]):
            facts.append(f"- {code(name)} is any dtype.")
    facts += [f"- Requires {code(clause['text'])}." for clause in entry["clauses"]]
    if facts:
        yield "\n".join(facts)


def holds_integers(entry: Entry, name: str) -> bool:
    pattern = next(p["pattern"] for p in entry["arguments"] if p["name"] == name) or "any"
    dtype = pattern.partition("[")[0]
    choices = entry["names"].get(dtype, {}).get("choices") or [dtype]
    return all(re.fullmatch(r"u?int\d+|bool", choice) for choice in choices)


def section(entry: Entry) -> Iterator[str]:
    definition = registry.operator_named(entry["name"]).definition
    yield f"### {code(entry['function'])}"
    yield f"```\n{wrapped(definition.native.schema.decode())}\n```"
    yield from paragraphs(entry["doc"] or "", [argument["name"] for argument in entry["arguments"]])
    yield from contract(entry, definition.native)
    inputs = [
        code(name)
        for formula in definition.formulas
        for name in formula.inputs
        if not holds_integers(entry, name)
    ]
    gradients = f"Differentiable in {', '.join(inputs)}." if inputs else "Not differentiable."
    yield gradients + (" Takes `out=`." if entry["out"] else "")


def families(library: dict[str, Any]) -> dict[str, list[Entry]]:
    """A family is a folder of ops/."""
    manifests = {path: (ROOT / "ops" / path).read_text() for path in library["manifests"]}
    found: dict[str, list[Entry]] = {}
    for entry in library["ops"]:
        declaration = rf"func:[\s>|\"'-]*{re.escape(entry['name'].partition('::')[2])}\("
        path = next(path for path, source in manifests.items() if re.search(declaration, source))
        folder = Path(path).parts[0]
        found.setdefault(_TITLES.get(folder, folder.replace("_", " ").capitalize()), []).append(entry)
    return found


def page(grouped: dict[str, list[Entry]]) -> str:
    contents = [
        [
            f"[{title}](#{title.lower().replace(' ', '-')}-family)",
            ", ".join(link(e["function"]) for e in entries),
        ]
        for title, entries in grouped.items()
    ]
    blocks = [_INTRODUCTION, table(["Family", "Operators"], contents)]
    for title, entries in grouped.items():
        blocks += [f"## {title} family", *(block for entry in entries for block in section(entry))]
    blocks.append(re.sub(r"\{(\w+)\}", lambda found: link(found[1]), UPSTREAM.read_text()))
    return "\n\n".join(blocks)


def link(name: str) -> str:
    return f"[`{name}`](#{name})"


def upstream_problems(functions: set[str]) -> Iterator[str]:
    """The table is written by hand, so it is held against the operators that exist."""
    source = UPSTREAM.read_text()
    for name in sorted(set(re.findall(r"\{(\w+)\}", source)) - functions):
        yield f"{UPSTREAM.name} refers to {name}, which is not a built-in operator"
    for namespace, provided in ferrule.compat._TABLES.items():
        for name in sorted({re.split(r"[.(]", adapter.schema)[0] for adapter in provided.adapters}):
            if f"`{namespace}::{name}`" not in source:
                yield f"{UPSTREAM.name} lacks {namespace}::{name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    library = json.loads((paths.builtin_library() / "library.json").read_text())
    wanted = page(families(library))
    problems = list(upstream_problems({entry["function"] for entry in library["ops"]}))
    if not check:
        PAGE.write_text(wanted)
    elif not PAGE.is_file() or PAGE.read_text() != wanted:
        problems.append(f"{PAGE} is stale; run `make docs`")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
