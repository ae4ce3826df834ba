"""Compiles a .cu file for the simulated device."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ferrule._build.paths import include_path
from ferrule._build.tools import Outcome, compile_to, cxx_compiler, run
from ferrule._build.translate import Untranslatable, translate

# How gcc and clang say that a header or a name is unknown.
_UNKNOWN = re.compile(
    r"error: (?:(\S+): No such file"
    r"|'(\S+)' (?:file not found|was not declared|has not been declared|does not name)"
    r"|'(\w+)' is not a member of '(?:cg|cooperative_groups)'"
    r"|'(?:const )?class cooperative_groups::[^']*'(?: {aka '[^']*'})? has no member named '(\w+)'"
    r"|no (?:member|type|template) named '(\w+)' in (?:namespace )?'cooperative_groups"
    r"|(?:use of undeclared identifier|unknown type name|there are no arguments to) '(\w+)')"
)
_FLAGS = (
    "-w -O1 -gdwarf-4 -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-threadsafe-statics "
    "-fno-optimize-sibling-calls -fno-math-errno"
)
_MACROS = "-D__CUDACC__ -D__CUDA_ARCH__=800 -DFR_SIMULATED -include cuda_runtime.h"


def simulate(
    source: Path, includes: Sequence[str], nvcc_flags: Sequence[str], folder: Path, target: Path
) -> Outcome:
    """Preprocesses, rewrites what is not C++, and compiles with a check before each load and store."""
    # Of nvcc's flags, only those that change the text mean anything here.
    textual = ("-D", "-U", "-I")
    kept = [
        b for a, b in zip(["", *nvcc_flags], nvcc_flags, strict=False) if a in textual or b[:2] in textual
    ]
    standard = [flag.replace("--", "-") for flag in nvcc_flags if re.match(r"--?std=", flag)]
    cxx, text = [*cxx_compiler(), "-std=gnu++17", *standard, *_FLAGS.split()], target.with_suffix(".ii")
    # The simulator's cuda_runtime.h must be found before any other.
    own = f"-I{include_path()}/ferrule/simulated"
    passed, output, _ = compile_to(
        [*cxx, *_MACROS.split(), own, *includes, *kept, "-x", "c++", source], folder, text, "-E"
    )
    if passed:
        code = os.fsdecode(text.read_bytes())
        with contextlib.suppress(Untranslatable):
            text.write_bytes(os.fsencode(translate(code)))
        volatile = (
            ["-mllvm", "-tsan-distinguish-volatile=1"]
            if "fr_sim_built_with_clang" in code
            else ["--param", "tsan-distinguish-volatile=1"]
        )
        passed, output, _ = run(
            [*cxx, "-fsanitize=thread,alignment", *volatile, "-c", text, "-o", target], folder
        )
    missing = dict.fromkeys(name for found in _UNKNOWN.findall(output) for name in found if name)
    if missing and not passed:
        output = f"cannot simulate {source}: the simulated device has no {', '.join(missing)}\n{output}"
    return Outcome(passed, output)
