"""Writes docs/python.md from docstrings, and docs/c.md from headers. With --check, fails if one is stale."""

from __future__ import annotations

import argparse
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

from operator_docs import ROOT, code, paragraphs, table, text, wrapped

import ferrule

_NOTICE = "<!-- `make docs` writes this page from {}. -->"
_MODULES = {"compat": ("install",), "onnx": ("export", "register")}
_HEADERS = {
    "For kernels": "tensor kernel half float8 random",
    "For programs": "runtime host hooks model engine program onnx",
}
# A comment that ends on the line above, and a function that starts at the margin.
_FUNCTION = re.compile(
    r"^(?:/\*((?:(?!\*/).)*)\*/\n)?"
    r"(?:FR_PRINTF\S+ \S+ |FR_HOST_DEVICE )?(?:FR_EXPORT|static inline) ([^;{]*?\))\s*[;{]",
    re.MULTILINE | re.DOTALL,
)


def python_section(name: str, thing: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} {code(name)}"
    arguments = []
    if inspect.isfunction(thing):
        signature = inspect.signature(thing)
        params = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        arguments = [p.name for p in params]
        yield f"```\n{wrapped(f'{name}{inspect.Signature(params)}')}\n```"
    yield from paragraphs(inspect.getdoc(thing) or "", arguments or [name])
    for member, method in vars(thing).items() if inspect.isclass(thing) else ():
        if inspect.isfunction(method) and method.__doc__ and (member == "__call__" or member[0] != "_"):
            yield from python_section(f"{name}.{member}", method, level + 1)


def python_page() -> Iterator[str]:
    yield _NOTICE.format("the package's docstrings")
    yield "# The Python interface"
    yield "The public names of `ferrule`. Those in `ferrule.ops` have [their own page](operators.md)."
    for name in sorted({*ferrule.__all__} - {"ops"}, key=str.lower):
        thing = getattr(ferrule, name)
        yield from python_section(name, thing, 2)
        for member in _MODULES.get(name, ()):
            yield from python_section(f"{name}.{member}", getattr(thing, member), 3)
        if name == "load_model":
            yield from python_section("Model", inspect.get_annotations(thing, eval_str=True)["return"], 3)


def comment(words: str) -> str:
    return text(re.sub(r"\n *\*", " ", words))


def c_page() -> Iterator[str]:
    yield _NOTICE.format("the headers in include/ferrule")
    yield "# The C interface"
    yield (
        "The functions of each header, with its comments. The headers themselves have the structs. "
        "[Writing kernels](kernels.md) has `vec.h`, `element.h` and `builtins.h`."
    )
    for title, names in _HEADERS.items():
        yield f"## {title}"
        for name in names.split():
            source = (ROOT / f"include/ferrule/{name}.h").read_text()
            yield f"### [`<ferrule/{name}.h>`](../include/ferrule/{name}.h)"
            yield comment(source[2 : source.index("*/")])
            rows = [[code(signature), comment(words)] for words, signature in _FUNCTION.findall(source)]
            yield table(["Function", "Notes"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for name, blocks in (("python", python_page()), ("c", c_page())):
        page, wanted = ROOT / f"docs/{name}.md", "\n\n".join(blocks) + "\n"
        if not check:
            page.write_text(wanted)
        elif not page.is_file() or page.read_text() != wanted:
            sys.exit(f"{page} is stale; run `make docs`")


if __name__ == "__main__":
    main()
