"""The programs that a build runs."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ferrule._build.paths import prefix


class BuildError(RuntimeError):
    """A manifest or its sources did not build. The message is the compiler's."""


class Outcome(NamedTuple):
    passed: bool
    output: str
    listing: str = ""


def ferrulec() -> Path:
    return prefix() / "bin/ferrulec"


def simulator() -> Path:
    return prefix() / "lib/libferrule_simulator.a"


def aten_schemas() -> Path | None:
    """PyTorch's native_functions.yaml."""
    package = importlib.util.find_spec("torchgen")
    path = (
        package
        and package.origin
        and Path(package.origin).parent / "packaged/ATen/native/native_functions.yaml"
    )
    return path if path and path.is_file() else None


def words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(
            f"cannot split {variable} into words, as a shell would: {error} in {os.environ[variable]!r}"
        ) from None


def _compiler(language: str, variable: str, usual: tuple[str, str, str]) -> list[str]:
    given = os.environ.get(variable, "").strip()
    command = (
        [given]
        if shutil.which(given)
        else words_of(variable) or [next(filter(shutil.which, usual), usual[0])]
    )
    found = shutil.which(command[0])
    if not found:
        raise BuildError(
            f"cannot find the {language} compiler {command[0]!r}; install {usual[1]} or clang, or name one "
            f"in {variable}"
        )
    return [os.path.abspath(found), *command[1:]]


def c_compiler() -> list[str]:
    return _compiler("C", "CC", ("cc", "gcc", "clang"))


def cxx_compiler() -> list[str]:
    return _compiler("C++", "CXX", ("c++", "g++", "clang++"))


def run(command: Sequence[str | Path], folder: Path | None = None, lists: bool = False) -> Outcome:
    """With `lists`, the standard output is a listing, and no part of the messages."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error
    output = (done.stderr if lists else done.stdout + done.stderr).decode(errors="replace").strip()
    silent = f"{command[0]} ended with status {done.returncode}" if done.returncode else ""
    return Outcome(done.returncode == 0, output or silent, os.fsdecode(done.stdout))


def compile_to(command: Sequence[str | Path], folder: Path, target: Path, stage: str = "-c") -> Outcome:
    """Beside the target goes a rule for make, which lists every file that was read."""
    return run(
        [*command, stage, "-o", target, "-MD", "-MT", "object", "-MF", target.with_suffix(".d")], folder
    )
