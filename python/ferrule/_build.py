"""Turns a manifest into a built library: runs ferrulec, then the C compiler."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule._nvcc import architecture_flags, architectures, nvcc
from ferrule._paths import include_path, prefix
from ferrule._translate import Untranslatable, translate

Outcome = tuple[bool, str]

# How gcc and clang say that a header or a name is unknown.
_UNKNOWN = re.compile(
    r"error: (?:(\S+): No such file"
    r"|'(\S+)' (?:file not found|was not declared|has not been declared|does not name)"
    r"|(?:use of undeclared identifier|unknown type name|there are no arguments to) '(\w+)')"
)


class BuildError(RuntimeError):
    """A manifest or its sources did not build. The message is the compiler's."""


@dataclass(frozen=True)
class Request:
    manifest: Path
    namespace: str | None = None
    sources: tuple[Path, ...] = ()
    simulated: bool = False  # .cu sources are built for the simulated device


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


def _compiler(language: str, variable: str, usual: tuple[str, str, str]) -> list[str]:
    given = os.environ.get(variable, "").strip()
    command = (
        [given]
        if shutil.which(given)
        else shlex.split(given) or [next(filter(shutil.which, usual), usual[0])]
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


def _run(command: Sequence[str | Path], folder: Path | None = None) -> Outcome:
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

    def generate(self) -> None:
        options = ["--namespace", self.request.namespace] if self.request.namespace else []
        options += ["--aten", str(schemas)] if (schemas := aten_schemas()) else []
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

    def sources(self) -> list[Path]:
        return [*self.files("sources"), *self.request.sources]

    def includes(self) -> list[str]:
        # Only a simulated build may find the simulator's cuda_runtime.h, and it must find no other.
        simulated = [Path(include_path(), "ferrule/simulated")] if self.request.simulated else []
        return [f"-I{path}" for path in [include_path(), *simulated, *self.files("include_dirs")]]

    def run_compiler(self, command: Sequence[str | Path], target: Path, stage: str = "-c") -> Outcome:
        return _run(
            [*command, stage, "-o", target, "-MMD", "-MT", "object", "-MF", target.with_suffix(".d")],
            self.base,
        )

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

    def simulate(self, source: Path, target: Path) -> Outcome:
        """Preprocesses, rewrites what is not C++, and compiles with a check before each load and store."""
        # Of nvcc's flags, only those that change the text mean anything here.
        own = self.plan["nvcc_flags"]
        kept = [
            b
            for a, b in zip(["", *own], own, strict=False)
            if a in ("-D", "-U", "-I") or b[:2] in ("-D", "-U", "-I")
        ]
        standard = [flag.replace("--", "-") for flag in own if re.match(r"--?std=", flag)]
        cxx = [*cxx_compiler(), "-std=gnu++17", *standard, "-w", "-O1", "-fPIC", "-fvisibility=hidden"]
        macros = ["-D__CUDACC__", "-D__CUDA_ARCH__=800", "-DFR_SIMULATED", "-include", "cuda_runtime.h"]
        text = target.with_suffix(".ii")
        command = [*cxx, *macros, "-iquote", self.folder, *self.includes(), *kept, "-x", "c++", source]
        passed, output = self.run_compiler(command, text, "-E")
        if passed:
            code = os.fsdecode(text.read_bytes())
            with contextlib.suppress(Untranslatable):
                text.write_bytes(os.fsencode(translate(code)))
            clang = "fr_sim_built_with_clang" in code
            checks = [
                "-fsanitize=thread,alignment",
                "-mllvm" if clang else "--param",
                f"{'-' * clang}tsan-distinguish-volatile=1",
            ]
            rest = [
                "-g",
                "-fno-strict-aliasing",
                "-fno-threadsafe-statics",
                "-fno-optimize-sibling-calls",
                "-fno-math-errno",
            ]
            passed, output = _run([*cxx, *checks, *rest, "-c", text, "-o", target], self.base)
        missing = dict.fromkeys(name for found in _UNKNOWN.findall(output) for name in found if name)
        if missing and not passed:
            output = f"cannot simulate {source}: the simulated device has no {', '.join(missing)}\n{output}"
        return passed, output

    def compile_jobs(self) -> list[Callable[[Path], Outcome]]:
        extra = [*self.plan["cflags"], *shlex.split(os.environ.get("CFLAGS", ""))]
        cc = [
            *c_compiler(),
            *self.plan["base_cflags"],
            "-pipe",
            "-iquote",
            str(self.folder),
            *self.includes(),
        ]
        commands = [[*cc, "-O1", *extra, "-w", str(self.folder / f"{self.plan['name']}_glue.c")]]
        tiers = self.plan["tiers"]["any"] | self.plan["tiers"].get(platform.machine(), {})
        for source in self.files("tiered_sources"):
            commands += [
                [*cc, "-O3", "-Wall", *extra, *flags, f"-DFR_TIER={tier}", str(source)]
                for tier, flags in tiers.items()
            ]
        simulated = []
        for source in self.sources():
            if source.suffix != ".cu":
                commands.append([*cc, "-O3", "-Wall", *extra, str(source)])
            elif self.request.simulated:
                simulated.append(functools.partial(self.simulate, source))
            else:
                commands.append(self.nvcc_command(source))
        return [*(functools.partial(self.run_compiler, command) for command in commands), *simulated]

    def compile(self, scratch: Path) -> list[Path]:
        jobs = self.compile_jobs()
        objects = [scratch / f"{number}.o" for number in range(len(jobs))]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            outcomes = list(pool.map(lambda job, target: job(target), jobs, objects))
        errors = dict.fromkeys(output for passed, output in outcomes if not passed)
        if errors:
            raise BuildError("\n".join(errors))
        for output in dict.fromkeys(output for _, output in outcomes if output):
            warnings.warn(output, stacklevel=1)
        found = {self.base / path for obj in objects for path in _read_dependencies(obj.with_suffix(".d"))}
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
            if self.request.simulated and name in ("cuda", "cudart", "cudart_static"):
                continue
            candidates = (
                [self.base / name]
                if "/" in name
                else [folder / f"lib{name}{suffix}" for folder in folders for suffix in (".a", ".so")]
            )
            self.inputs |= {path for path in candidates if path.is_file()}
            flags.append(str(self.base / name) if "/" in name else f"-l{name}")
        if self.request.simulated:
            self.inputs.add(simulator())
            flags += ["-Wl,--whole-archive", str(simulator()), "-Wl,--no-whole-archive", "-lstdc++"]
        elif any(path.suffix == ".cu" for path in self.sources()):
            _, settings = _run([nvcc() or "nvcc", "--dryrun", "-shared", "none.o"])
            flags += re.findall(r'"(-L[^"]+)"', settings)
            flags += ["-lcudart_static", "-lstdc++", "-ldl", "-lrt", "-lpthread"]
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
        ops = [*self.plan["ops"], *self.plan["aten_ops"]]
        kernels = [kernel for op in ops for kernel in op["kernels"] if kernel["name"] in undefined]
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
