"""`ferrule new`: a small working library, or one that takes over another's operators."""

from __future__ import annotations

import importlib
import json
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from ferrule._build import cache, editor, tools

_TEMPLATES = Path(__file__).parents[1] / "template"

_ENTRY = """\
  - func: {schema}
    defined_by: {module}
    reference: previous
    # tensors: {{{patterns}}}
    # dispatch: {{CPU: {kernel}}}
"""
_STUB = """
/* {schema} */
fr_status {kernel}(fr_context *ctx, const {struct} *a) {{
    (void)a;
    return fr_fail(ctx, "its kernel is not written yet");
}}
"""


def _check_namespace(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name.lower() in [
        "fr",
        "ferrule",
        "aten",
        "prim",
        "prims",
    ]:
        raise ValueError(f"{name!r} cannot be a namespace; choose one with --namespace")


def _write(folder: Path, files: dict[str, str], next_steps: str) -> None:
    for name in files:
        if (folder / name).exists():
            raise ValueError(f"{folder / name} already exists, so nothing was written")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
    editor.write_files(cache.request_for(folder))
    print(f"Wrote {', '.join(files)} in {folder}. Next:\n{next_steps}")


def from_template(folder: Path, namespace: str | None) -> None:
    name = namespace or re.sub(r"\W+", "_", folder.resolve().name, flags=re.ASCII).strip("_")
    _check_namespace(name)
    files = ("ops.yaml", "kernels.c", "reference.py")
    _write(
        folder,
        {file: (_TEMPLATES / file).read_text().replace("NAME", name) for file in files},
        f"    ferrule check {shlex.quote(str(folder))}\nand in Python:\n"
        f"    ferrule.load({str(folder)!r}).scale_rows(torch.ones(2, 3), torch.arange(3.0))",
    )


def _objection(manifest: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "ops.yaml")).write_text(manifest, "utf-8")
        done = subprocess.run(
            [tools.ferrulec(), path, "--check"], capture_output=True, text=True, check=False
        )
    return done.stderr.partition("error: ")[2].partition("\n")[0] if done.returncode else None


def from_registered(folder: Path, namespace: str, module: str) -> None:
    """No kernel is listed yet, so loading it changes nothing."""
    from ferrule._torch import private

    _check_namespace(namespace)
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; name the module that defines the operators with --import") from None
    if not (operators := private.operators_in(namespace)):
        raise ValueError(
            f"{module} defines no operator in {namespace}; name the module that does with --import"
        )
    manifest = f"# yaml-language-server: $schema=.ferrule/ops.schema.json\nnamespace: {namespace}\n"
    manifest, source = manifest + "sources: [kernels.c]\nops:\n", f'#include "{namespace}.h"\n'
    for schema in map(private.schema_of, operators):
        text = str(schema).removeprefix(f"{namespace}::")
        name = text.partition("(")[0].replace(".", "_")
        names = [p.name for p in schema.arguments if "Tensor" in str(p.type)]
        results = [
            p.name or (f"out{i}" if schema.returns[1:] else "return")
            for i, p in enumerate(schema.returns)
            if str(p.type) == "Tensor" and not p.alias_info
        ]
        patterns = ", ".join(f'{own}: "float32[...]"' for own in names + results)
        entry = _ENTRY.format(schema=json.dumps(text), module=module, patterns=patterns, kernel=f"{name}_cpu")
        if reason := _objection(manifest + entry):
            print(f"{namespace}::{text} is left out: {reason}")
            continue
        manifest += entry
        source += _STUB.format(
            schema=re.sub(r"[*/?\\](?=[*/?\\])", r"\g<0> ", text),
            kernel=f"{name}_cpu",
            struct=f"{namespace}_{name}_args",
        )
    _write(
        folder,
        {"ops.yaml": manifest, "kernels.c": source},
        "    write an operator's kernel and its `tensors`, uncomment its `dispatch`, and run\n"
        f"    ferrule check {shlex.quote(str(folder))}",
    )
