"""Turns a manifest into a built library: runs ferrulec, then the C compiler."""

from __future__ import annotations

import ast
import functools
import json
import os
import platform
import re
import shutil
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule._build import inputs
from ferrule._build.nvcc import architecture_flags, architectures, nvcc
from ferrule._build.paths import include_path
from ferrule._build.simulated import simulate
from ferrule._build.symbols import CODE, DATA, kept_apart
from ferrule._build.tools import (
    BuildError,
    Outcome,
    aten_schemas,
    c_compiler,
    compile_to,
    cxx_compiler,
    ferrulec,
    run,
    simulator,
    words_of,
)

_CXX, _ASSEMBLY, _BUILT = (".cc", ".cpp", ".cxx"), (".s", ".S"), (".o", ".a")
_SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


@dataclass(frozen=True)
class Request:
    manifest: Path
    namespace: str | None = None
    sources: tuple[Path, ...] = ()
    simulated: bool = False  # .cu sources are built for the simulated device
    debug: bool = False
    sanitize: bool = False


class Build:
    """One build into `folder`. `inputs` gathers every path that the result depends on, though nothing be
    there."""

    def __init__(self, request: Request, folder: Path) -> None:
        self.request, self.folder, self.base = request, folder, request.manifest.parent
        self.inputs: set[Path] = set()
        self.plan: dict[str, Any] = {}
        self.notes = ""
        self.shared_libraries: set[Path] = set()  # other than the system's
        self.architectures: list[str] | None = None  # of the GPUs, if nvcc has built for any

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

    def compiler_command(self) -> list[str | Path]:
        options = ["--namespace", self.request.namespace] if self.request.namespace else []
        options += ["--aten", str(schemas)] if (schemas := aten_schemas()) else []
        return [ferrulec(), self.request.manifest, *options]

    def generate(self) -> None:
        passed, self.notes, _ = run([*self.compiler_command(), "-o", self.folder])
        if not passed:
            raise BuildError(self.notes)
        self.plan = json.loads((self.folder / "library.json").read_text("utf-8", errors="surrogateescape"))
        self.inputs |= {self.base / path for path in self.plan["manifests"]}
        listed = [
            item
            for key in ("sources", "tiered_sources", "typed_sources", "python_files")
            for item in self.plan[key]
        ]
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
            try:
                source = original.read_bytes()
                tree = ast.parse(source, original)
                (self.folder / "references").mkdir(exist_ok=True)
                (self.folder / item["shipped"]).write_bytes(source)
            except OSError as error:
                message = f"cannot copy {original} into the built library: {error.strerror}"
                raise BuildError(self.diagnostic(item["at"], message)) from None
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
            self.inputs.add(original)

    def sources(self) -> list[Path]:
        return [*self.files("sources"), *self.request.sources]

    def cuda_sources(self) -> list[Path]:
        listed = dict.fromkeys([*self.files("typed_sources"), *self.sources()])
        return [path for path in listed if path.suffix == ".cu"]

    def has_cxx(self) -> bool:
        return any(
            path.suffix in _CXX
            for path in (*self.sources(), *self.files("tiered_sources"), *self.files("typed_sources"))
        )

    def includes(self) -> list[str]:
        return [f"-I{path}" for path in [include_path(), *self.files("include_dirs")]]

    def nvcc_command(self, source: Path) -> list[str]:
        cuda, own = nvcc(), self.plan["nvcc_flags"]
        if not cuda:
            raise BuildError(f"{source} needs nvcc; put it on PATH, or name it in NVCC")
        self.architectures = self.architectures or architectures()
        try:
            targets = architecture_flags(self.architectures, own)
        except ValueError as error:
            raise BuildError(str(error)) from None
        fixed = ["-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{self.folder}"]
        return [cuda, *fixed, *self.includes(), *targets, *own, str(source)]

    def c_command(self, *defaults: str, is_cxx: bool = False) -> list[str]:
        compiler, key = (cxx_compiler(), "cxxflags") if is_cxx else (c_compiler(), "cflags")
        folders = ["-iquote", str(self.folder), *self.includes()]
        own = [*self.plan[key], *words_of(key.upper())]
        own += ["-O1", "-g", "-fno-omit-frame-pointer", *_SANITIZERS] * self.request.sanitize
        own += ["-O0", "-g3"] * self.request.debug
        return [*compiler, *self.plan[f"base_{key}"], "-pipe", *folders, *defaults, *own]

    def variants(self, source: Path) -> list[list[str]]:
        """The flags of each of a source's builds."""
        tiers = self.plan["tiers"]["any"] | self.plan["tiers"].get(platform.machine(), {})
        by_tier = [
            [*flags, f"-DFR_TIER={tier}"]
            for tier, flags in tiers.items()
            if source in self.files("tiered_sources")
        ]
        typed = [item for item in self.plan["typed_sources"] if self.base / item["path"] == source]
        by_dtype = [flags for item in typed for flags in item["builds"]]
        varied = [[*a, *b] for a in by_dtype or [[]] for b in by_tier or [[]]] if by_dtype or by_tier else []
        return varied + ([[]] if source in self.sources() else [])

    def commands(self) -> list[tuple[Path, list[str]]]:
        """Each source but CUDA's, with a command that compiles it once."""
        commands = []
        for source in dict.fromkeys(
            [*self.files("typed_sources"), *self.files("tiered_sources"), *self.sources()]
        ):
            if source.suffix not in (".cu", *_BUILT):
                own = ["-Wa,--noexecstack"] if source.suffix in _ASSEMBLY else ["-O3", "-Wall"]
                command = self.c_command(*own, is_cxx=source.suffix in _CXX)
                commands += [(source, [*command, *flags, str(source)]) for flags in self.variants(source)]
        return commands

    def cuda_job(self, source: Path, dtype_flags: list[str]) -> Callable[[Path], Outcome]:
        if self.request.simulated:
            includes = ["-iquote", str(self.folder), *self.includes()]
            flags = [*self.plan["nvcc_flags"], *dtype_flags]
            job = functools.partial(simulate, source, includes, flags, self.base)
        else:
            job = functools.partial(compile_to, [*self.nvcc_command(source), *dtype_flags], self.base)
        return functools.partial(kept_apart, job, CODE + DATA) if dtype_flags else job

    def compile_jobs(self) -> Sequence[Callable[[Path], Outcome]]:
        def job(*command: str) -> Callable[[Path], Outcome]:
            return functools.partial(compile_to, list(command), self.base)

        jobs = [job(*self.c_command("-O1"), "-w", str(self.folder / f"{self.plan['name']}_glue.c"))]
        for source, command in self.commands():
            # Data stays merged, so that all sources share what an inline function keeps.
            is_variant = source.suffix in _CXX and self.variants(source) != [[]]
            jobs.append(functools.partial(kept_apart, job(*command), CODE) if is_variant else job(*command))
        if self.has_cxx():
            catcher = Path(include_path()) / "ferrule/catch.h"
            jobs.append(job(*self.c_command("-O1", is_cxx=True), "-fexceptions", "-x", "c++", str(catcher)))
        return jobs + [
            self.cuda_job(source, flags) for source in self.cuda_sources() for flags in self.variants(source)
        ]

    def compile(self, scratch: Path) -> list[Path]:
        jobs, cc, nvcc_flags = self.compile_jobs(), self.c_command(), self.plan["nvcc_flags"]
        objects = [scratch / f"{number}.o" for number in range(len(jobs))]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            outcomes = pool.map(lambda job, target: job(target), jobs, objects)
            report = pool.submit(
                run, [*cc, "-E", "-v", "-x", "c", os.devnull, "-o", scratch / "none.i"], self.base
            )
            said = [outcome[:2] for outcome in outcomes]
        errors = dict.fromkeys(output for passed, output in said if not passed)
        if errors:
            raise BuildError("\n".join([*errors, self.notes]).strip())
        for output in dict.fromkeys(output for _, output in said if output):
            warnings.warn(output, stacklevel=1)
        folders = [
            f for option in ("-I", "-isystem") for f in inputs.folders_after(option, nvcc_flags, self.base)
        ]
        rules = filter(
            Path.exists, (target.with_suffix(".d") for target in objects)
        )  # plain assembly has none
        self.inputs |= {*self.sources(), *([Path(cxx_compiler()[0]).resolve()] if self.has_cxx() else [])}
        self.inputs |= inputs.of_compiler(rules, report.result().output, folders, self.base)
        self.inputs |= inputs.named_in(cc, self.base)
        built = sorted(
            (path for path in self.sources() if path.suffix in _BUILT), key=lambda path: path.suffix == ".a"
        )
        return objects + built

    def link_flags(self) -> list[str]:
        flags = [*self.plan["base_ldflags"], *self.plan["cflags"], *self.plan["ldflags"]]
        flags += [*words_of("CFLAGS"), *words_of("LDFLAGS"), *_SANITIZERS * self.request.sanitize]
        # A sanitizer's runtime comes from the program that loads the library.
        flags += [] if any(flag.startswith("-fsanitize") for flag in flags) else ["-Wl,--no-undefined"]
        for folder in self.files("library_dirs"):
            flags += [f"-L{folder}", "-Xlinker", "-rpath", "-Xlinker", str(folder)]
        for name in self.plan["libraries"]:
            if not (self.request.simulated and name in ("cuda", "cudart", "cudart_static")):
                flags.append(str(self.base / name) if "/" in name else f"-l{name}")
        if self.has_cxx() and "-stdlib=libc++" not in self.plan["cxxflags"]:
            flags.append("-lstdc++")
        if self.request.simulated:
            flags += ["-Wl,--whole-archive", str(simulator()), "-Wl,--no-whole-archive", "-lstdc++"]
        elif self.cuda_sources():
            flags += re.findall(
                r'"(-L[^"]+)"', run([nvcc() or "nvcc", "--dryrun", "-shared", "none.o"]).output
            )
            flags += ["-lcudart_static", "-lstdc++", "-ldl", "-lrt", "-lpthread"]
        return [*flags, "-lm"]

    def link(self, objects: list[Path]) -> None:
        flags, target = self.link_flags(), self.folder / f"lib{self.plan['name']}_ops.so"
        linked = run(
            [*c_compiler(), "-shared", "-Wl,--trace", "-o", target, *objects, *flags], self.base, lists=True
        )
        if not linked.passed:
            raise BuildError(self.explain_link_error(linked.output))
        read, folders = inputs.traced(linked.listing, self.base), inputs.folders_after("-L", flags, self.base)
        folders += [self.base / name for name in os.environ.get("LIBRARY_PATH", "").split(":") if name]
        self.inputs |= inputs.of_linker(read, folders) | inputs.named_in(flags, self.base)
        self.shared_libraries = {
            path
            for path in read
            if ".so" in path.suffixes and (path.parent in folders or self.base in path.parents)
        }

    def is_portable(self) -> bool:
        """Whether an equal project in another folder would get the same library."""
        settings = json.dumps([self.plan, *map(words_of, ("CFLAGS", "LDFLAGS"))], ensure_ascii=False)
        return not (self.shared_libraries or self.plan["library_dirs"] or str(self.base) in settings)

    def explain_link_error(self, output: str) -> str:
        undefined = set(re.findall(r"undefined (?:reference to|hidden symbol|symbol):? [`']?(\w+)", output))
        ops = [*self.plan["ops"], *self.plan["aten_ops"]]
        kernels = [kernel for op in ops for kernel in op["kernels"] if kernel["name"] in undefined]
        errors = [
            self.diagnostic(kernel["at"], f"no source defines `{kernel['name']}`") for kernel in kernels[:20]
        ]
        if len(kernels) > 20:
            errors.append(f"and {len(kernels) - 20} more kernels that no source defines")
        if not kernels or undefined - {kernel["name"] for kernel in kernels}:
            errors.append(output)
        if self.plan["typed_sources"] and ("multiple definition" in output or "duplicate symbol" in output):
            errors.append(
                "A typed source is compiled once for each dtype: make its helpers static, or name them with "
                "FR_TYPED. "
                "Each kernel in it needs that variable in its entry."
            )
        elif self.plan["tiered_sources"] and (
            "multiple definition" in output or "duplicate symbol" in output
        ):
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
        self.inputs = {path for path in self.inputs if self.folder not in (path, *path.parents)}
