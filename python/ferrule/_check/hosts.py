"""The hosts of `ferrule check --host`. Each takes and gives PyTorch's values."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ferrule._build import paths, tools
from ferrule._build.bundle import write_bundle
from ferrule._check.targets import Call, Fault, Target, Untried
from ferrule._check.worker import receive, send
from ferrule._load import load
from ferrule._runtime import nodes, tiers
from ferrule._runtime.library import Hosted
from ferrule._runtime.nodes import Input
from ferrule._torch import encoding, random
from ferrule._torch.definition import Definition
from ferrule._torch.signature import Signature, map_tensors, tensors

_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _array(tensor: torch.Tensor) -> Any:
    """It shares the tensor's memory."""
    from ferrule._numpy.values import DTYPES

    if (dtype := DTYPES[encoding.dtype_number(tensor.dtype)]) is None:
        raise Untried(f"{tensor.dtype}, which the host lacks")
    return tensor.detach().view(_RAW[tensor.itemsize]).numpy().view(dtype)


def _tensor(array: Any) -> Any:
    if isinstance(array, list | tuple):
        return [*map(_tensor, array)]
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        return getattr(torch, array.name) if hasattr(array, "itemsize") else array
    data = bytearray(array.__array__().tobytes())
    dtype = getattr(torch, array.dtype.name)
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(array.shape)


def _random_bytes() -> torch.Tensor:
    """Those that the reference will draw."""
    return torch.tensor(random.draw(None, torch.device("cpu"))).view(torch.int32)


class Host(Target):
    is_pytorch = False

    def __init__(self, variants: list[str], folder: Path) -> None:
        super().__init__(variants)
        self.folder = folder

    def obstacle(self, definition: Definition) -> str | None:
        return super().obstacle(definition) if definition.backends else "it has no C kernel"

    def begin(self, entry: dict[str, Any], definition: Definition) -> None:
        self.entry, self.definition = entry, definition

    def differentiated(self, definition: Definition) -> set[str]:
        return set()


class NumPy(Host):
    def begin(self, entry: dict[str, Any], definition: Definition) -> None:
        super().begin(entry, definition)
        self.function = getattr(load(self.folder, framework="numpy"), entry["function"])

    def run(self, call: Call, signature: Signature, values: list[Any]) -> Any:
        import numpy

        class Generator(numpy.random.RandomState):
            def bytes(self, length: Any) -> Any:
                return _random_bytes().numpy().tobytes()

        pairs = zip(signature.arguments, encoding.plain(values), strict=True)
        args, kwargs = signature.split(
            [Generator() if p.code == "G" else map_tensors(_array, v) for p, v in pairs]
        )
        results = zip(signature.results, signature.unpack(self.function(*args, **kwargs)), strict=True)
        return signature.pack(
            [torch.device(v) if p.code[-1] == "D" and v else _tensor(v) for p, v in results]
        )


class _Graph(Host):
    """Runs a call as a node."""

    def outputs(self, constants: list[Any], inputs: list[torch.Tensor], call: Callable[[], Any]) -> list[Any]:
        """The written arguments' new values, and then the new results."""
        raise NotImplementedError

    def run(self, call: Call, signature: Signature, values: list[Any]) -> Any:
        inputs: list[torch.Tensor] = []

        def place(tensor: torch.Tensor) -> Input:
            inputs.append(tensor)
            return Input(len(inputs) - 1)

        def in_pytorch() -> list[Any]:
            copies = [map_tensors(torch.clone, value) for value in values]
            results = zip(signature.results, signature.unpack(call(copies)), strict=True)
            return [copies[i] for i in written] + [value for p, value in results if not p.returns_argument]

        written = [i for i, p in enumerate(signature.arguments) if p.written]
        pairs = zip(signature.arguments, encoding.plain(values), strict=True)
        constants = [place(_random_bytes()) if p.code == "G" else map_tensors(place, v) for p, v in pairs]
        outputs = iter(self.outputs(constants, inputs, in_pytorch))
        for i in written:
            for old, new in zip(tensors(values[i]), tensors(next(outputs)), strict=True):
                old.copy_(new)
        return signature.pack(
            [values[p.argument] if p.returns_argument else next(outputs) for p in signature.results]
        )


class Jax(_Graph):
    def _operator(self, name: str) -> Any:
        module = load(self.folder, framework="jax")
        everything = (op for function in module.__all__ for op in getattr(module, function).overloads)
        return next(op for op in everything if op.declared.entry["name"] == name)

    def obstacle(self, definition: Definition) -> str | None:
        return self._operator(definition.name).obstacle

    def begin(self, entry: dict[str, Any], definition: Definition) -> None:
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_platforms", "cpu")
        self.op = self._operator(definition.name)

    def differentiated(self, definition: Definition) -> set[str]:
        return set(self.op.gradients.formulas)

    def outputs(self, constants: list[Any], inputs: list[torch.Tensor], call: Callable[[], Any]) -> list[Any]:
        import jax

        op, arrays = self.op, [jax.numpy.array(_array(t)) for t in inputs]
        varying = [i for i, t in enumerate(inputs) if t.requires_grad and torch.is_grad_enabled()]

        def function(*own: Any) -> list[Any]:
            outputs = op.outputs(
                constants, [*(dict(enumerate(arrays)) | dict(zip(varying, own, strict=True))).values()]
            )
            return [outputs[name] for name in op.gradients.outputs.values()]

        if not varying:
            return _tensor(function())
        outputs = function(*(arrays[i] for i in varying))
        leaves, tree = jax.tree.flatten(outputs)
        names = [
            name
            for name, own in zip(op.gradients.outputs.values(), outputs, strict=True)
            for _ in jax.tree.leaves(own)
        ]
        used = [
            i
            for i, name in enumerate(names)
            if name not in (*op.gradients.unnamed, *op.declared.entry["constants"])
        ]
        used = [i for i in used if jax.numpy.issubdtype(leaves[i].dtype, jax.numpy.inexact)]
        _, pull_back = jax.vjp(
            lambda *own: [*map(jax.tree.leaves(function(*own)).__getitem__, used)],
            *(arrays[i] for i in varying),
        )

        class Through(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *given: torch.Tensor) -> Any:
                return tuple(_tensor(leaves[i]).clone() for i in used)

            @staticmethod
            def backward(ctx: Any, *grads: torch.Tensor) -> Any:
                cotangents = [jax.numpy.array(_array(g.conj().resolve_conj())) for g in grads]
                return tuple(g.conj() for g in _tensor(pull_back(cotangents)))

        through: Any = Through
        attached = dict(zip(used, through.apply(*(inputs[i] for i in varying)), strict=True))
        return jax.tree.unflatten(tree, [*(dict(enumerate(_tensor(leaves))) | attached).values()])


class Onnx(_Graph):
    def obstacle(self, definition: Definition) -> str | None:
        return nodes.obstacle(definition.native, definition.signature.arguments, definition.signature.results)

    def outputs(self, constants: list[Any], inputs: list[torch.Tensor], call: Callable[[], Any]) -> list[Any]:
        import onnxruntime as ort
        from onnx import helper

        from ferrule.onnx import register

        def number(t: torch.Tensor) -> int:
            if t.is_complex() or t.dtype == torch.float8_e8m0fnu:
                raise Untried(f"{t.dtype}, which the host lacks")
            return helper.np_dtype_to_tensor_dtype(_array(t).dtype)

        def fetched(value: Any) -> torch.Tensor:
            made = torch.empty(value.shape(), dtype=next(dtypes))
            if made.numel():
                ctypes.memmove(made.data_ptr(), value.data_ptr(), made.nbytes)
            return made

        signature, like = self.definition.signature, call()
        domain, _, name = self.definition.name.partition("::")
        given = {f"in{i}": t.contiguous() for i, t in enumerate(inputs)}
        wanted = {f"out{i}": t for i, t in enumerate(tensors(like))}
        if not wanted:
            raise Untried("a call with no outputs, which is no node")
        text = nodes.arguments_text(signature.label, signature.arguments, constants)
        ends = (
            [helper.make_tensor_value_info(n, number(t), None) for n, t in side.items()]
            for side in (given, wanted)
        )
        graph = helper.make_graph(
            [helper.make_node(name, [*given], [*wanted], domain=domain, arguments=text)], "case", *ends
        )
        model = helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)]
        )
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.log_severity_level = 4
        register(options, self.folder)
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        raw = {n: t.view(_RAW[t.itemsize]).numpy() for n, t in given.items()}
        feed = {
            n: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(raw[n], number(t)) for n, t in given.items()
        }
        try:
            values, dtypes = (
                iter(session.run_with_ort_values([*wanted], feed)),
                (t.dtype for t in wanted.values()),
            )
        except Exception as error:
            raise RuntimeError(str(error)) from None
        return [map_tensors(lambda _: fetched(next(values)), value) for value in like]


class _Apart(Host):
    """In a process that has PyTorch but cannot import Ferrule, since a name is registered only once."""

    arguments: list[str | Path]

    def begin(self, entry: dict[str, Any], definition: Definition) -> None:
        super().begin(entry, definition)
        script = Path(__file__).with_name("worker.py")
        run = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
        self.worker = subprocess.Popen(
            [sys.executable, "-c", run, *self.arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def run(self, call: Call, signature: Signature, values: list[Any]) -> Any:
        assert self.worker.stdin and self.worker.stdout
        try:
            send(
                self.worker.stdin,
                (self.definition.name, tiers.cpu_tier(), torch.get_rng_state(), signature.split(values)),
            )
            error, returned, (args, kwargs) = receive(self.worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise Fault(f"crash: the host's process ended with status {self.worker.wait()}") from None
        if error:
            raise RuntimeError(error)
        for old, new in zip(tensors(values), tensors([*args, *kwargs.values()]), strict=True):
            if old.shape != new.shape:
                old.resize_(new.shape).copy_(new)
            else:  # with all its storage, so that stray writes show
                old.untyped_storage().copy_(new.untyped_storage())
        return returned


class Bundle(_Apart):
    def __init__(self, variants: list[str], folder: Path, scratch: Path) -> None:
        super().__init__(variants, folder)
        bundle = folder.parent if folder.name == "_library" else scratch / "bundle"
        if not bundle.exists():
            write_bundle(folder, bundle)
        self.arguments = ["bundle", bundle / "_ferrule" / paths.BUNDLED_RUNTIME, bundle]


class Libtorch(_Apart):
    _SOURCE = """
        #include <ferrule/libtorch.h>
        extern "C" void start(const char *path) { ferrule::register_library(path); }
        """

    def __init__(self, variants: list[str], folder: Path, scratch: Path) -> None:
        super().__init__(variants, folder)
        (source := scratch / "start.cpp").write_text(self._SOURCE)
        libtorch, own, made = Path(torch.__file__).parent, paths.prefix(), scratch / "start.so"
        command: list[str | Path] = [
            *tools.cxx_compiler(),
            "-std=c++20",
            "-shared",
            "-fPIC",
            source,
            "-o",
            made,
        ]
        for home in (libtorch, own):
            command += [f"-I{home}/include", f"-L{home}/lib", "-Xlinker", "-rpath", "-Xlinker", home / "lib"]
        passed, output, _ = tools.run([*command, "-lferrule_torch", "-lferrule", "-ltorch_cpu", "-lc10"])
        if not passed:
            raise tools.BuildError(output)
        self.arguments = ["libtorch", paths.shared_object("ferrule"), made, folder]


@contextlib.contextmanager
def target(name: str, variants: list[str], folder: Path) -> Iterator[Target]:
    for package in {"numpy": ["numpy"], "jax": ["jax"], "onnx": ["onnx", "onnxruntime"]}.get(name, []):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    Hosted(folder)  # which refuses a library that only PyTorch can run
    with tempfile.TemporaryDirectory() as scratch:
        if name in ("bundle", "libtorch"):
            yield (Bundle if name == "bundle" else Libtorch)(variants, folder, Path(scratch))
        else:
            yield {"numpy": NumPy, "jax": Jax, "onnx": Onnx}[name](variants, folder)
