"""Turns a manifest into a built library: runs ferrulec, then the C compiler."""

from __future__ import annotations

import ast
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule._paths import include_path, prefix


class BuildError(RuntimeError):
    """A manifest or its sources did not build. The message is the compiler's."""


@dataclass(frozen=True)
class Request:
    manifest: Path
    namespace: str | None = None
    sources: tuple[Path, ...] = ()


def ferrulec() -> Path:
    return prefix() / "bin/ferrulec"


def c_compiler() -> list[str]:
    given = os.environ.get("CC", "").strip()
    command = (
        [given]
        if shutil.which(given)
        else shlex.split(given) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    )
    found = shutil.which(command[0])
    if not found:
        raise BuildError(
            f"cannot find the C compiler {command[0]!r}; install gcc or clang, or name one in CC"
        )
    return [os.path.abspath(found), *command[1:]]


def nvcc() -> str | None:
    return shutil.which(os.environ.get("NVCC") or "nvcc") or shutil.which(
        f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"
    )


def _run(command: Sequence[str | Path], folder: Path | None = None) -> tuple[bool, str]:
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
    output = (done.stdout + done.stderr).decode(errors="replace").strip()
    return done.returncode == 0, output or (
        f"{command[0]} ended with status {done.returncode}" if done.returncode else ""
    )


def _read_dependencies(rule: Path) -> list[str]:
    text = os.fsdecode(rule.read_bytes()).replace("\\\n", " ").partition(":")[2]
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in re.findall(r"(?:\\ |\S)+", text)]


class Build:
    """One build into `folder`. `inputs` gathers every file that the result depends on."""

    def __init__(self, request: Request, folder: Path) -> None:
        self.request, self.folder, self.base = request, folder, request.manifest.parent
        self.inputs: set[Path] = set()
        self.plan: dict[str, Any] = {}
        self.notes = ""

    def diagnostic(self, place: list[int], message: str) -> str:
        number, line, column = place
        path = self.base / self.plan["manifests"][number]
        lines = path.read_text("utf-8-sig", errors="replace").split("\n")
        return (
            f"{path}:{line}:{column}: error: {message}\n  {lines[min(line, len(lines)) - 1]}\n  "
            f"{' ' * (column - 1)}^"
        )

    def files(self, key: str) -> list[Path]:
        return list(dict.fromkeys(self.base / item["path"] for item in self.plan[key]))

    def generate(self) -> None:
        options = ["--namespace", self.request.namespace] if self.request.namespace else []
        passed, self.notes = _run([ferrulec(), self.request.manifest, "-o", self.folder, *options])
        if not passed:
            raise BuildError(self.notes)
        self.plan = json.loads((self.folder / "library.json").read_text("utf-8", errors="surrogateescape"))
        self.inputs |= {self.base / path for path in self.plan["manifests"]}
        listed = [item for key in ("sources", "tiered_sources", "python_files") for item in self.plan[key]]
        errors = [
            self.diagnostic(item["at"], f"there is no file {self.base / item['path']}")
            for item in listed
            if not (self.base / item["path"]).is_file()
        ]
        if errors:
            raise BuildError("\n".join(errors))

    def copy_python_files(self) -> None:
        for item in self.plan["python_files"]:
            original = self.base / item["path"]
            source = original.read_bytes()
            try:
                tree = ast.parse(source, original)
            except (SyntaxError, ValueError) as error:
                raise BuildError(f"{original}: error: {error}") from None
            words = {
                getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "id", "asname")
            }
            missing = [f for f in item["functions"] if f["name"] not in words and "*" not in words]
            if missing:
                raise BuildError(
                    "\n".join(
                        self.diagnostic(f["at"], f"{item['path']} does not define `{f['name']}`")
                        for f in missing
                    )
                )
            (self.folder / "references").mkdir(exist_ok=True)
            (self.folder / item["shipped"]).write_bytes(source)
            self.inputs.add(original)

    def compile_commands(self) -> list[list[str]]:
        includes = [f"-I{path}" for path in [include_path(), *self.files("include_dirs")]]
        extra = [*self.plan["cflags"], *shlex.split(os.environ.get("CFLAGS", ""))]
        cc = [*c_compiler(), *self.plan["base_cflags"], "-pipe", "-iquote", str(self.folder), *includes]
        commands = []
        tiers = self.plan["tiers"]["any"] | self.plan["tiers"].get(platform.machine(), {})
        for source in self.files("tiered_sources"):
            commands += [
                [*cc, "-O3", "-Wall", *extra, *flags, f"-DFR_TIER={tier}", str(source)]
                for tier, flags in tiers.items()
            ]
        for source in [*self.files("sources"), *self.request.sources]:
            if source.suffix != ".cu":
                commands.append([*cc, "-O3", "-Wall", *extra, str(source)])
            elif cuda := nvcc():
                commands.append(
                    [
                        cuda,
                        "-O3",
                        "-Xcompiler=-fPIC,-fvisibility=hidden",
                        f"-I{self.folder}",
                        *includes,
                        *self.plan["nvcc_flags"],
                        str(source),
                    ]
                )
            else:
                raise BuildError(f"{source} needs nvcc; put it on PATH, or name it in NVCC")
        return [[*cc, "-O1", *extra, "-w", str(self.folder / f"{self.plan['name']}_glue.c")], *commands]

    def compile(self, scratch: Path) -> list[Path]:
        commands = self.compile_commands()
        objects = [scratch / f"{number}.o" for number in range(len(commands))]
        full = [
            [*command, "-c", "-o", path, "-MMD", "-MT", "object", "-MF", f"{path}.d"]
            for command, path in zip(commands, objects, strict=True)
        ]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            outcomes = list(pool.map(lambda command: _run(command, self.base), full))
        errors = dict.fromkeys(output for passed, output in outcomes if not passed)
        if errors:
            raise BuildError("\n".join(errors))
        for output in dict.fromkeys(output for _, output in outcomes if output):
            warnings.warn(output, stacklevel=1)
        found = {self.base / path for obj in objects for path in _read_dependencies(Path(f"{obj}.d"))}
        self.inputs |= {path for path in found if self.folder not in path.parents}
        return objects

    def link(self, objects: list[Path]) -> None:
        folders = self.files("library_dirs")
        flags = [*self.plan["base_ldflags"], *self.plan["cflags"], *self.plan["ldflags"]]
        flags += [
            word for variable in ("CFLAGS", "LDFLAGS") for word in shlex.split(os.environ.get(variable, ""))
        ]
        # A sanitizer's runtime comes from the program that loads the library.
        flags += [] if any(flag.startswith("-fsanitize") for flag in flags) else ["-Wl,--no-undefined"]
        flags += [
            word
            for folder in folders
            for word in (f"-L{folder}", "-Xlinker", "-rpath", "-Xlinker", str(folder))
        ]
        for name in self.plan["libraries"]:
            candidates = (
                [self.base / name]
                if "/" in name
                else [folder / f"lib{name}{suffix}" for folder in folders for suffix in (".a", ".so")]
            )
            self.inputs |= {path for path in candidates if path.is_file()}
            flags.append(str(self.base / name) if "/" in name else f"-l{name}")
        if any(path.suffix == ".cu" for path in [*self.files("sources"), *self.request.sources]):
            _, settings = _run([nvcc() or "nvcc", "--dryrun", "-shared", "none.o"])
            flags += [
                *re.findall(r'"(-L[^"]+)"', settings),
                "-lcudart_static",
                "-lstdc++",
                "-ldl",
                "-lrt",
                "-lpthread",
            ]
        passed, output = _run(
            [
                *c_compiler(),
                "-shared",
                "-o",
                self.folder / f"lib{self.plan['name']}_ops.so",
                *objects,
                *flags,
                "-lm",
            ],
            self.base,
        )
        if not passed:
            raise BuildError(self.explain_link_error(output))

    def explain_link_error(self, output: str) -> str:
        undefined = set(re.findall(r"undefined (?:reference to|hidden symbol|symbol):? [`']?(\w+)", output))
        kernels = [
            kernel for op in self.plan["ops"] for kernel in op["kernels"] if kernel["name"] in undefined
        ]
        errors = [
            self.diagnostic(kernel["at"], f"no source defines `{kernel['name']}`") for kernel in kernels[:20]
        ]
        if len(kernels) > 20:
            errors.append(f"and {len(kernels) - 20} more kernels that no source defines")
        if not kernels or undefined - {kernel["name"] for kernel in kernels}:
            errors.append(output)
        if self.plan["tiered_sources"] and ("multiple definition" in output or "duplicate symbol" in output):
            errors.append(
                "A tiered source is compiled once for each tier: make its helpers static, or name them "
                "with FR_TIERED."
            )
        return "\n".join(errors)

    def run(self) -> None:
        self.generate()
        self.copy_python_files()
        scratch = self.folder / "objects"
        scratch.mkdir()
        self.link(self.compile(scratch))
        shutil.rmtree(scratch)
