"""The `ferrule` command. Each subcommand imports only what it needs."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import ferrule
from ferrule._build import cache, folders, nvcc, output, paths, tools
from ferrule._build.cache import BUILTIN
from ferrule._runtime.versions import ABI_VERSION, explained


def _library(options: argparse.Namespace, device: str = "cpu") -> Path:
    given, simulated = Path(os.path.expanduser(options.library)), device == "simulated"
    sanitize, debug = getattr(options, "sanitize", False), getattr(options, "debug", False)
    if options.library == BUILTIN and not given.exists():
        given = paths.builtin_library() if device == "cpu" else paths.builtin_cuda_manifest()
    if not (simulated or sanitize or debug):
        folder = cache.find_library(given, options.namespace, options.source)
    elif folders.is_built_library(given) and not (given / "ops.yaml").is_file():
        option = "--device simulated" if simulated else "--sanitize" if sanitize else "--debug"
        raise ValueError(f"{option} builds a library from its sources, but {given} is built already")
    else:
        request = cache.request_for(given, options.namespace, options.source, debug)
        folder = cache.built(dataclasses.replace(request, simulated=simulated, sanitize=sanitize))
    from ferrule._torch.load import load_extended

    load_extended(folder, given, options.namespace)
    return folder


def _new(options: argparse.Namespace) -> int:
    from ferrule._maintain import new

    folder = Path(options.folder).expanduser()
    if options.registered and not options.namespace:
        new.from_registered(folder, options.registered, options.module or options.registered)
    elif options.registered or options.module:
        raise ValueError("--import needs --from, and --from takes no --namespace")
    else:
        new.from_template(folder, options.namespace)
    return 0


def _diff(options: argparse.Namespace) -> int:
    from ferrule._maintain.diff import diff

    return int(diff(*(cache.find_library(Path(own).expanduser()) for own in (options.old, options.new))))


def _build_library(options: argparse.Namespace) -> int:
    print(
        output.build(
            options.library,
            options.output,
            namespace=options.namespace,
            sources=options.source,
            verbose=True,
            debug=options.debug,
            bundle=options.bundle,
            layout=options.layout,
        )
    )
    return 0


def _check(options: argparse.Namespace) -> int:
    from ferrule._check import sanitize

    if (options.sanitize or options.large) and options.device != "cpu":
        raise ValueError("--sanitize and --large are for --device cpu")
    if options.host and (options.sanitize or options.large or options.device != "cpu"):
        raise ValueError("--host goes with none of --sanitize, --large and --device")
    if options.sanitize and not sanitize.is_active():
        return sanitize.run_again(options.arguments)
    folder = _library(options, options.device)
    from ferrule._check.cases import Options
    from ferrule._check.run import check

    command = ["ferrule", "check", options.library, *(f"--source={source}" for source in options.source)]
    command += [f"--namespace={options.namespace}"] if options.namespace else []
    command += [f"--device={options.device}"] if options.device != "cpu" else []
    command += [f"--host={options.host}"] if options.host else []
    command += ["--sanitize"] * options.sanitize + ["--debug"] * options.debug
    chosen = (
        options.op,
        options.cases,
        options.case,
        options.tier,
        options.seed,
        options.timeout,
        options.device,
        options.large,
        options.host,
    )
    return 0 if check(folder, Options(command, *chosen)) else 1


def _bench(options: argparse.Namespace) -> int:
    from ferrule_bench import DEVICE_SUITES, SUITES, run

    suites = [options.library] if options.library in (*SUITES, *DEVICE_SUITES) else []
    if options.library == "." and not (Path("ops.yaml").is_file() or folders.is_built_library(Path())):
        suites = ["operators"] if options.op else list(SUITES)
    return run(
        suites, None if suites else _library(options), options.op, options.json, options.plot, options.quick
    )


def _generate(options: argparse.Namespace) -> int:
    from ferrule._run import folder, terminal

    chosen = terminal.Options(
        *(getattr(options, field.name) for field in dataclasses.fields(terminal.Options))
    )
    if folder.is_exported(options.model):
        terminal.generate(chosen)
    else:
        from ferrule.models.commands.generate import generate

        generate(chosen)
    return 0


def _export(options: argparse.Namespace) -> int:
    from ferrule.models.commands.export import export

    export(options.model, options.output.expanduser(), options.weights, options.kv_cache, options.calibration)
    return 0


def _quantize(options: argparse.Namespace) -> int:
    from ferrule.models.commands.quantize import quantize

    quantize(options.model, options.output.expanduser(), options.weights, options.calibration)
    return 0


def _serve(options: argparse.Namespace) -> int:
    from ferrule._run.terminal import is_under_torchrun
    from ferrule.serving import models, server

    chosen = models.Options(*(getattr(options, field.name) for field in dataclasses.fields(models.Options)))
    if server.needs_pytorch(chosen) or is_under_torchrun():
        from ferrule.models.commands.serve import serve

        serve(chosen)
    else:
        server.serve(chosen)
    return 0


def _compiler() -> str:
    try:
        command = tools.c_compiler()
    except tools.BuildError as error:
        return str(error)
    version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False).stdout
    return f"{shlex.join(command)}: {version.partition(chr(10))[0]}"


def _torch() -> str:
    if importlib.util.find_spec("torch") is None:
        return "not installed"
    import torch

    return f"{torch.__version__}, {torch.get_num_threads()} threads"


def _info(options: argparse.Namespace) -> int:
    folder = cache.cache_folder()
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    facts = {
        "ferrule": f"{ferrule.__version__}, library ABI {ABI_VERSION}",
        "python": sys.version.split()[0],
        "torch": _torch(),
        "compiler": _compiler(),
        "nvcc": nvcc.nvcc() or "not found",
        "gpu targets": " ".join(nvcc.architectures()) or "nvcc's default",
        "cpu tier": f"{ferrule.cpu_tier()}, of {', '.join(ferrule.cpu_tiers())}",
        "cache": f"{folder}, {size / 2**20:.1f} MiB",
        "headers": paths.include_path(),
        "cmake prefix": paths.cmake_prefix_path(),
    }
    print("\n".join(f"{name:13} {fact}" for name, fact in facts.items()))
    return 0


def _count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _case(text: str) -> str:
    if not re.fullmatch(r"\d+|[a-z]+:\w+", text, re.ASCII):
        raise argparse.ArgumentTypeError(
            f"expected a whole number, or a case such as race:N or long:NAME, got {text!r}"
        )
    return text


def _positive(text: str) -> int:
    if not 0 < _count(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {(1 << 31) - 1}, got {text!r}")
    return int(text)


def _adapter(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not re.fullmatch(r"[\w-]+", name) or not path:
        raise argparse.ArgumentTypeError(
            f"expected NAME=PATH, with a name of letters, digits, _ and -, got {text!r}"
        )
    return name, os.path.expanduser(path)


def _add_model_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    generate = command("generate", _generate, "continue a text with a transformers model, or an exported one")
    quantize = command("quantize", _quantize, "round a model's weights once, and save it")
    export = command("export", _export, "write a folder that runs with no PyTorch")
    serve = command("serve", _serve, "serve models through OpenAI's API")
    dtypes = ("int8", "bfloat16", "float16")
    for sub in (generate, quantize, export, serve):
        sub.add_argument(
            "models" if sub is serve else "model",
            nargs="+" if sub is serve else None,
            metavar="MODEL",
            help="a name on the Hugging Face hub, a folder or a .gguf file",
        )
        default = "int4, or as they are if they are rounded already" if sub is quantize else "as they are"
        sub.add_argument("--weights", choices=("int4", *dtypes), help=f"default: {default}")
    for sub in (generate, export, serve):
        sub.add_argument("--kv-cache", choices=dtypes, help="default: the model's dtype")
    for sub in (generate, serve):
        sub.add_argument("--threads", type=_positive, metavar="N", help="default: one for each core")
        sub.add_argument(
            "--trust-libraries", action="store_true", help="load the native code in an exported folder"
        )
        drafts = sub.add_mutually_exclusive_group()
        drafts.add_argument(
            "--draft",
            metavar="MODEL",
            help="a small model that guesses tokens; default: copy them from the context",
        )
        drafts.add_argument(
            "--no-draft", dest="draft", action="store_const", const=False, help="guess no tokens"
        )

    generate.add_argument("--prompt", metavar="TEXT")
    generate.add_argument("--max-new-tokens", type=_count, default=128, metavar="N", help="default: 128")
    generate.add_argument("--temperature", type=float, help="default: 0, which is greedy; 1 with --top-p")
    generate.add_argument(
        "--top-p",
        type=float,
        metavar="P",
        help="sample from the likeliest tokens that reach this probability",
    )
    generate.add_argument("--seed", type=int, help="default: a new one each time")
    generate.add_argument(
        "--chat",
        action="store_true",
        help="use the model's chat template; with no --prompt, read a turn from each line",
    )

    for sub in (quantize, export):
        sub.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
        sub.add_argument(
            "--calibration", type=Path, metavar="FILE", help="a text like those that the model will read"
        )

    serve.add_argument(
        "--adapter",
        type=_adapter,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a LoRA adapter, which a request chooses as its model; repeatable",
    )
    serve.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine reaches"
    )
    serve.add_argument("--port", type=_count, default=8000, help="default: 8000; 0 takes a free one")
    serve.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name by which clients reach it; repeatable",
    )
    serve.add_argument(
        "--api-key",
        default=os.environ.get("FERRULE_API_KEY"),
        metavar="KEY",
        help="default: FERRULE_API_KEY, or none",
    )
    serve.add_argument(
        "--cache-tokens",
        type=_positive,
        metavar="N",
        help="the KV cache of all requests together (default: 16384)",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ferrule", description="PyTorch custom operators in plain C.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str, library: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        if library:
            sub.add_argument(
                "library", nargs="?", default=".", metavar="DIR", help=f"{library} (default: this folder)"
            )
            sub.add_argument(
                "--namespace", help="register the operators under this name; their C keeps the manifest's"
            )
            sub.add_argument(
                "--source",
                action="append",
                default=[],
                metavar="FILE",
                help="a source that the manifest does not list; repeatable",
            )
        return sub

    new = command("new", _new, "write a small working library")
    new.add_argument("folder", metavar="DIR")
    new.add_argument("--namespace", help="default: the folder's name")
    new.add_argument(
        "--from",
        dest="registered",
        metavar="NAMESPACE",
        help="start from the operators that PyTorch has there",
    )
    new.add_argument(
        "--import", dest="module", help="the Python module that defines those (default: NAMESPACE)"
    )

    diff = command("diff", _diff, "name what a library's new release breaks, and exit with 1 if anything")
    for name in ("old", "new"):
        diff.add_argument(name, metavar=name.upper(), help="a manifest, a folder or a built library")

    build = command(
        "build",
        _build_library,
        "build a library and print its folder",
        "a manifest, or a folder with ops.yaml",
    )
    build.add_argument("-o", "--output", metavar="DIR", help="copy the built library here")
    build.add_argument("--bundle", action="store_true", help="add the runtime, so that users need no Ferrule")
    build.add_argument(
        "--layout",
        choices=output.LAYOUTS,
        default="package",
        help="`kernels` is a bundle for Hugging Face's kernels (default: package)",
    )

    check = command(
        "check",
        _check,
        "test each operator on inputs drawn from its contract",
        f"a manifest, a folder, a built library, or `{BUILTIN}`",
    )
    check.add_argument(
        "--op", action="append", default=[], metavar="NAME", help="only this operator; repeatable"
    )
    check.add_argument(
        "--cases", type=_count, default=48, metavar="N", help="cases for each operator (default: 48)"
    )
    check.add_argument("--case", type=_case, metavar="N", help="only this case, as a finding names it")
    check.add_argument("--sanitize", action="store_true", help="build and run under ASan and UBSan")
    check.add_argument("--large", action="store_true", help="also pass more than 2^31 elements")
    for sub in (build, check):
        sub.add_argument("--debug", action="store_true", help="build for a debugger, with no optimisation")
    check.add_argument(
        "--device",
        choices=("cpu", "cuda", "simulated"),
        default="cpu",
        help="whose kernels to run; `simulated` runs the CUDA ones with no GPU (default: cpu)",
    )
    check.add_argument(
        "--host",
        choices=("numpy", "jax", "onnx", "libtorch", "bundle"),
        help="run the cases through this host, in place of PyTorch in Python",
    )
    check.add_argument("--tier", help="only this CPU tier")
    check.add_argument("--seed", type=int, default=0)
    check.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for one case (default: 120)"
    )

    bench = command(
        "bench",
        _bench,
        "time a library against its references, or run a suite",
        "a library as for check, or a suite: attention, build, cuda, hosts, linear, model, operators, "
        "overhead, serve (outside a library: all but cuda)",
    )
    bench.add_argument(
        "--op",
        action="append",
        default=[],
        metavar="NAME",
        help="only this operator, or in a suite this kind of work; repeatable",
    )
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    bench.add_argument(
        "--plot", type=Path, metavar="FILE", help="for attention or model: also draw the figures"
    )
    bench.add_argument("--quick", action="store_true", help="fewer shapes and repeats")

    _add_model_commands(command)
    command("info", _info, "show versions, the compiler, the CPU tier and the cache")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    options.arguments = sys.argv[1:] if arguments is None else arguments
    if options.run in (_new, _check, _bench):
        sys.path.append(os.getcwd())  # for a module under `defined_by`
    try:
        return options.run(options)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except tools.BuildError as error:
        print(error, file=sys.stderr)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        print(f"ferrule: error: {explained(error)}", file=sys.stderr)
    return 1
