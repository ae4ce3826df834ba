"""`ferrule check --sanitize`. AddressSanitizer must be the first library in a process, so the command starts
again."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ferrule._build import tools

_HOW_TO_ALIGN = ". A tensor may start at any element: use fr_vload, fr_vstore or memcpy, and not a cast"


def is_active() -> bool:
    return hasattr(ctypes.CDLL(None), "__asan_init")


def _library(name: str) -> Path | None:
    found = Path(tools.run([*tools.c_compiler(), f"-print-file-name={name}"]).output)
    return found if found.is_absolute() and found.is_file() else None


def run_again(arguments: Sequence[str]) -> int:
    is_clang = "clang" in tools.run([*tools.c_compiler(), "--version"]).output
    runtime = _library(f"libclang_rt.asan-{platform.machine()}.so" if is_clang else "libasan.so")
    if not runtime:
        raise ValueError(
            f"--sanitize needs the compiler's runtime; install {'libclang-rt-dev' if is_clang else 'libasan'}"
        )
    # It must also find the C++ library, which PyTorch's exceptions need. Python itself leaks.
    settings = {
        "LD_PRELOAD": " ".join(filter(None, (str(runtime), "libstdc++.so.6", os.environ.get("LD_PRELOAD")))),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:" + os.environ.get("ASAN_OPTIONS", ""),
    }
    return subprocess.call([sys.executable, "-m", "ferrule", *arguments], env=os.environ | settings)


def finding(output: str) -> str | None:
    """What a sanitizer wrote, in one line."""
    if found := re.search(r"^(\S+): runtime error: (.*)", output, re.M):
        advice = _HOW_TO_ALIGN if "misaligned address" in found[2] else ""
        return f"undefined behaviour: {found[2]}, at {os.path.basename(found[1])}{advice}"
    if found := re.search(r"ERROR: AddressSanitizer: ([\w-]+)", output):
        access = re.search(r"^(READ|WRITE) of size \d+", output, re.M)
        frames = re.findall(r"^ *#\d+ \S+ in (\S+) (\S+:\d+)", output.partition("\n\n")[0], re.M)
        own = [
            f", in {name} at {os.path.basename(place)}"
            for name, place in frames
            if "/include/ferrule/" not in place and "sanitizer" not in place
        ]
        kind = "a stray access beside a result or scratch" if found[1] == "use-after-poison" else found[1]
        return f"AddressSanitizer: {kind}{f' ({access[0]})' if access else ''}{''.join(own[:1])}"
    return None
