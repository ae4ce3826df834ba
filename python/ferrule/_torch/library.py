"""A built library, as its generated module declares it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ferrule._runtime import abi
from ferrule._runtime.library import Built
from ferrule._torch import backend, cpu_fallback, device_memory, migrating, owners, private, registry
from ferrule._torch.definition import NEEDED, Definition, Formula, Function
from ferrule._torch.operator import Extension, Operator
from ferrule._torch.python_files import PythonFile
from ferrule._torch.signature import Signature

loaded_for: dict[Path, owners.Owner] = {}  # by folder, unless it was imported


class Library(Built):
    def __init__(self, module_file: str, shared_object: str, renamed_from: str | None = None) -> None:
        super().__init__(Path(module_file).resolve().parent, shared_object)
        namespaces = {renamed_from: self.native.name.decode()} if renamed_from else {}
        self.definitions: dict[str, Definition] = {}
        self.extensions: list[Extension] = []
        self.device_name: str | None = None
        self.digests: dict[Function | None, str] = {}  # of the backward functions' files
        self.file = functools.cache(lambda path: PythonFile(self.folder / path, namespaces))

    def _native(self, name: str) -> abi.Op:
        if name not in self.ops:
            raise RuntimeError(
                f"the shared object in {self.folder} does not have {name}; build the library again"
            )
        return self.ops[name]

    def operator(
        self,
        name: str,
        *,
        digest: str,
        describe: Function | None = None,
        names: Function | None = None,
        formulas: tuple[Formula, ...] = (),
        reference: tuple[str, str] | None = None,
        fake: tuple[str, str] | None = None,
        tags: tuple[str, ...] = (),
        autocast: str | dict[str, str] | None = None,
        inline: bool = False,
        python_keywords: bool = False,
        tangents: tuple[Formula, ...] = (),
        vmap: tuple[str, str] | None = None,
        batchable: tuple[str, ...] = (),  # from version 2, and no promise that samples stay apart
        optional: bool = False,
        one_call: tuple[str, ...] = (),
        constants: tuple[str, ...] = (),
        numbers: tuple[str, ...] = (),
        compare: tuple[str, str] | None = None,
        flops: Function | None = None,
        run: Function | None = None,
        defined_by: str | None = None,
        refers_to_previous: bool = False,
    ) -> Operator:
        native = self._native(name)
        op: Any = registry.operator_named(name, migrating.OthersOperator if defined_by else Operator)
        if optional and not reference and not any(native.kernels):
            return registry.operator_named(name)
        traces_reference = inline or any(formula.function is None for formula in formulas)
        for traced in (fake, vmap, reference if traces_reference else None):
            digest += self.file(traced[0]).digest if traced else ""
        digest += "".join(self.digests.get(formula.function, "") for formula in formulas)
        functions = [
            self.file(found[0]).function(found[1]) if found else None
            for found in (reference, fake, vmap, compare)
        ]
        self.definitions[name] = Definition(
            native,
            Signature(native),
            digest,
            describe,
            names,
            formulas,
            op.previous if refers_to_previous else functions[0],
            functions[1],
            tags,
            autocast,
            inline,
            python_keywords=python_keywords,
            tangents=tangents,
            vmap=functions[2],
            batchable=one_call,
            constants=constants,
            numbers=numbers,
            compare=functions[3],
            flops=flops,
            run=run,
            defined_by=defined_by,
            is_overridden=bool(defined_by),
            origin=self.origin,
        )
        return op

    def formula(self, inputs: tuple[str, ...], offered: tuple[str, ...], place: tuple[str, str]) -> Formula:
        """A Python function, which names what it uses as its parameters."""
        file, name = self.file(place[0]), place[1]
        for unknown in (uses := file.parameters(name)):
            if unknown not in (*offered, NEEDED):
                raise RuntimeError(
                    f"the backward function {name} has a parameter {unknown}, but it can only take "
                    f"{', '.join(offered)} and {NEEDED}"
                )
        self.digests[function := file.function(name)] = file.digest
        return Formula(inputs, uses, function)

    def out_operator(self, name: str, base: str) -> Operator:
        native = self._native(name)
        self.definitions[name] = dataclasses.replace(
            self.definitions[base],
            native=native,
            signature=Signature(native),
            formulas=(),
            tangents=(),
            vmap=None,
            batchable=(),
            run=None,
            inline=False,
            base=base,
        )
        return registry.operator_named(name)

    def aten_kernel(self, name: str, **declaration: Any) -> None:
        """A back end lists more operators than its sources define kernels for."""
        if any(self._native(name).kernels):
            registry.operator_named(name, backend.AtenOperator)
            self.operator(name, **declaration)

    def device(self, name: str, count: int = 1, falls_back: bool = False) -> None:
        self.device_name, self.device_count, self.falls_back = name, count, falls_back

    def extend(self, name: str, *, digest: str) -> None:
        self.extensions.append(Extension(self._native(name), digest))

    def drop_undefined(self, module: dict[str, Any], names: dict[str, tuple[str, ...]]) -> None:
        """Removes each wrapper, by its name, whose operators are all optional and have no kernel."""
        for name, operators in names.items():
            if not self.definitions.keys() & operators:
                del module[name]
                module["__all__"].remove(name)

    def register(self) -> None:
        owner = loaded_for.get(self.folder, owners.Owner(self.folder, None))
        with owners.claiming(self._provided(), owner, self.digest):
            registry.extend(self.extensions)
            if self.device_name:
                device_memory.check_name(self.device_name)
            registry.install(list(self.definitions.values()))
            if self.device_name:
                device_memory.start(self.device_name, self.native.allocator, self.device_count)
                cpu_fallback.turn(self.falls_back)

    def _provided(self) -> Iterator[str]:
        yield from self.definitions
        for extension in self.extensions:
            for key, kernel in zip(abi.BACKENDS, extension.native.kernels, strict=True):
                if kernel:
                    yield f"the {key} kernel of {extension.native.name.decode()}"
        if self.device_name:
            yield f"the {self.device_name} device"


def check_outs(label: str, out: Any, count: int) -> None:
    if not isinstance(out, tuple | list) or len(out) != count:
        found = f"{len(out)} items" if isinstance(out, tuple | list) else type(out).__name__
        raise TypeError(f"{label}: out must be a tuple of {count} tensors, got {found}")


class Overloads:
    """Chooses among the wrappers of one name: the first whose schema accepts the call."""

    def __init__(self, *choices: tuple[Operator, Callable[..., Any]]) -> None:
        self.choices = choices

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        choices = [(op, wrapper) for op, wrapper in self.choices if op.defined]
        for op, wrapper in choices:
            params = op.definition.signature.arguments
            keywords = op.definition.signature.keywords(kwargs)
            if "out" in (wrapper.__kwdefaults__ or {}) and all(param.name != "out" for param in params):
                keywords.pop("out", None)
            if private.accepts(op.public, args, keywords):
                return wrapper
        schemas = "".join(f"\n    {op.definition.signature.schema}" for op, _ in choices)
        raise TypeError(
            f"{self.choices[0][0].short_name.partition('.')[0]}: the arguments match none of its "
            f"overloads:{schemas}"
        )
