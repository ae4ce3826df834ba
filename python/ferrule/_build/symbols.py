"""Keeps apart the builds of a C++ or CUDA file for each dtype and tier."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ferrule._build.tools import Outcome, run

# nm's letters for the code of templates and inline functions with the groups that hold it, and their data.
CODE, DATA = "Wn", "Vu"


def kept_apart(job: Callable[[Path], Outcome], kinds: str, target: Path) -> Outcome:
    """Runs a compiler's job, and renames what the linker would merge. A template has one name in the builds
    for float16 and bfloat16, or for two tiers, and one of them would run the other's code."""
    compiled = job(target)
    listed = run(["nm", "--portability", target], lists=True) if compiled.passed else compiled
    if not listed.passed:
        return listed
    rows = (line.split() for line in listed.listing.splitlines())
    names = {row[0] for row in rows if row[0].startswith("_Z") and row[1] in kinds}
    if not names:
        return compiled
    table = target.with_suffix(".names")
    table.write_text("".join(f"{name} {name}.{target.stem}\n" for name in sorted(names)))
    renamed = run(["objcopy", f"--redefine-syms={table}", target])
    return compiled if renamed.passed else renamed
