"""Rewrites preprocessed CUDA as C++ for the simulated device. Lines keep their numbers.

    __global__ void k(int n) { ... }    ->  void k(int n) { fr_sim_kernel([=] { ... }, __func__); }
    k<<<grid, block>>>(n)               ->  k(n), fr_sim_run(grid, block)
    __shared__ float s[8];              ->  a reference to the simulator's memory

So the compiler itself resolves a launch's templates, overloads and conversions, and runs its arguments once.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

_SKIPPED = (
    r"""^\#[^\n]*|R"(?P<raw>\w*)\((?s:.*?)\)(?P=raw)"|"(?:\\.|[^"\\\n])*"|\b\d[\w.']*|'(?:\\.|[^'\\\n])*'"""
)
_WORDS = r"__global__|__launch_bounds__|__shared__|asm|__asm__|__asm|memcpy|memmove|memset"
_SITES = re.compile(rf"{_SKIPPED}|(?P<site>\b(?:{_WORDS})\b|(?<!operator)<<<)", re.MULTILINE)
_PUNCTUATION = re.compile(rf"{_SKIPPED}|(?P<mark>>>>(?!>)|[][(){{}};])", re.MULTILINE)
_SYSTEM_HEADER = re.compile(r'# \d+ ".*"(?: [12])? 3')
_UNSIZED = re.compile(r"\[\s*\]")
_CALL = re.compile(r"\s*\(")
_GROUP = re.compile(r"\([^][(){}]*\)|\[[^][(){}]*\]|\{[^][(){}]*\}|^#.*", re.MULTILINE)

Edit = tuple[int, int, str]


class Untranslatable(Exception):
    """The brackets do not match. The compiler can say where."""


def _find(text: str, start: int, marks: tuple[str, ...]) -> int:
    """The first of `marks` outside any bracket that opens after `start`."""
    depth = 0
    for found in _PUNCTUATION.finditer(text, start):
        mark = found["mark"]
        if depth == 0 and mark in marks:
            return found.start()
        depth += (mark in ("(", "[", "{")) - (mark in (")", "]", "}"))
    raise Untranslatable


def _parentheses(text: str, start: int) -> tuple[int, int]:
    opening = _find(text, start, ("(",))
    return opening, _find(text, opening + 1, (")",))


def _blank(text: str, start: int, end: int, replacement: str = "") -> Edit:
    return start, end, replacement + "\n" * text.count("\n", start, end)


def _statement_start(text: str, inside: int) -> int:
    return max(text.rfind(mark, 0, inside) for mark in ";{}") + 1


def _kernel(text: str, start: int, end: int) -> Iterator[Edit]:
    yield start, end, ""
    body = _find(text, end, ("{", ";"))
    if text[body] == ";":
        return
    bounds = text.find("__launch_bounds__", _statement_start(text, start), body)
    first, last = _parentheses(text, bounds) if bounds >= 0 else (0, 0)
    limits = ", " + re.sub(r"\n#.*|\n", " ", text[first + 1 : last]) if last else ""
    closing = _find(text, body + 1, ("}",))
    yield body, body, "{ fr_sim_kernel([=]() mutable -> void "
    yield closing + 1, closing + 1, f", __func__{limits}); }}"


def _launch(text: str, start: int) -> Iterator[Edit]:
    end = _find(text, start + 3, (">>>",))
    closing = _parentheses(text, end + 3)[1] + 1
    yield start, end + 3, ""
    yield closing, closing, f", fr_sim_run({text[start + 3 : end]})"


def _declared_names(declaration: str) -> list[str]:
    for pattern in (_GROUP, re.compile(r"<[^<>]*>|\b__attribute__\b")):
        while pattern.search(declaration):
            declaration = pattern.sub(" ", declaration)
    return [name for part in declaration.split(",") for name in re.findall(r"\w+", part)[-1:]]


def _shared(text: str, inside: int) -> Iterator[Edit]:
    start, end = _statement_start(text, inside), _find(text, inside, (";",))
    declaration = re.sub(r"\b(?:__shared__|extern|static)\b", "", text[start:end])
    dynamic = re.search(r"\bextern\b", text[start:end]) is not None
    shape = f"fr_sim_shared_{inside}"
    code = f"struct {shape} {{{_UNSIZED.sub('[1]', declaration)};}};"
    for name in _declared_names(declaration):
        kind = f"decltype({shape}::{name})"
        memory = (
            f'fr_sim_dynamic<{kind}>("{name}")'
            if dynamic
            else f'*({kind} *)fr_sim_shared("{name}", sizeof({kind}))'
        )
        code += f" static auto &{name} = {memory}; const bool {shape}_{name} = fr_sim_use_shared(&{name});"
    yield start, end + 1, code


def _edits(text: str) -> Iterator[Edit]:
    in_system_header = False
    for found in _SITES.finditer(text):
        site, (start, end) = found["site"], found.span()
        if re.match(r"# \d", found[0]):
            in_system_header = _SYSTEM_HEADER.match(found[0]) is not None
        elif site == "__global__":
            yield from _kernel(text, start, end)
        elif site == "__launch_bounds__":
            yield _blank(text, start, _parentheses(text, end)[1] + 1)
        elif site == "<<<":
            yield from _launch(text, start)
        elif site == "__shared__":
            yield from _shared(text, start)
        elif not site or in_system_header:
            continue
        elif "asm" in site:
            first, last = _parentheses(text, end)
            # With no instruction it is only a fence for the compiler.
            if not re.match(r'\(\s*""\s*[:)]', text[first : last + 1]):
                yield _blank(text, start, last + 1, 'fr_sim_stop("cannot simulate: inline PTX")')
        elif _CALL.match(text, end):
            yield start, end, "fr_sim_memset" if site == "memset" else "fr_sim_memcpy"


def translate(text: str) -> str:
    parts, done = [], 0
    for start, end, replacement in sorted(_edits(text), key=lambda edit: edit[:2]):
        if start >= done:
            parts += [text[done:start], replacement]
            done = end
    return "".join(parts) + text[done:]
