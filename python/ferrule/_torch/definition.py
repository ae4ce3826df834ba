"""What one loaded version of an operator consists of. Reloading swaps it as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ferrule._runtime import abi
from ferrule._torch import private
from ferrule._torch.signature import Signature

Function = Callable[..., Any]

NEEDED = "needed"  # in a backward function, the names of the inputs whose gradients are wanted


class LazyFunction:
    """A function of a file that has not been run yet."""

    def __init__(self, find: Callable[[], Function]) -> None:
        self.find = find
        self.function: Function | None = None

    def load(self) -> Function:
        if self.function is None:
            self.function = self.find()
        return self.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)


class Formula(NamedTuple):
    """The gradients of `inputs`, from the values named in `uses`. No function means through the reference."""

    inputs: tuple[str, ...]
    uses: tuple[str, ...]
    function: Function | None


@dataclass(frozen=True, eq=False)
class Definition:
    native: abi.Op
    signature: Signature
    digest: str  # of all that a compiled graph may have built in
    describe: Function | None = None
    names: Function | None = None
    formulas: tuple[Formula, ...] = ()
    reference: Function | None = None
    fake: Function | None = None
    tags: tuple[str, ...] = ()
    autocast: str | dict[str, str] | None = None
    inline: bool = False
    base: str | None = None  # of a generated .out overload
    python_keywords: bool = False  # torch.ops takes `input=` and `out=[a, b]` too
    tangents: tuple[Formula, ...] = ()  # whose `inputs` are outputs
    vmap: Function | None = None
    batchable: tuple[str, ...] = ()  # with `vmap: one_call`, the arguments that can take one more dimension
    constants: tuple[str, ...] = ()  # the outputs that the entry says have no gradient
    numbers: tuple[str, ...] = ()  # the tensor arguments that take a Python number too
    compare: Function | None = None  # for the checker
    flops: Function | None = None
    run: Function | None = None  # gives the leading dimensions that `batchable` share
    defined_by: str | None = None  # the Python module whose operator it is
    is_overridden: bool = False  # someone else has registered a kernel, so only the dispatcher may call it
    origin: tuple[Path, bytes] | None = None  # its library's folder, and the digest of the shared object
    has_contract: bool = True  # False for ferrule.define, whose descriptor serves only the hooks

    @property
    def name(self) -> str:
        return self.native.name.decode()

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(key for key, kernel in zip(abi.BACKENDS, self.native.kernels, strict=True) if kernel)

    @property
    def checks_elements(self) -> bool:
        return bool(self.native.steps[1])

    @property
    def waits_for_device(self) -> bool:
        """Whether a call of its CUDA kernel may copy a tensor to the host."""
        backend = next(
            (abi.BACKENDS.index(key) for key in self.backends if key in ("CUDA", abi.BACKENDS[-1])),
            None,
        )
        return backend is not None and (
            bool(self.native.steps[2])
            or (self.checks_elements and not self.native.flags & abi.GUARDS_ELEMENTS << backend)
        )

    @functools.cached_property
    def gradient_names(self) -> dict[str, str]:
        """What a formula calls the gradient of each output: the written arguments, and the new tensors."""
        outputs = [p.name for p in self.signature.arguments if p.written]
        outputs += [p.name for p in self.signature.results if p.holds_tensors and not p.returns_argument]
        return {name: "grad" if len(outputs) == 1 else f"grad_{name}" for name in outputs}

    @functools.cached_property
    def unnamed(self) -> tuple[str, ...]:
        """The outputs that the formulas leave out, though the entry does not call them constants."""
        uses = {name for formula in self.formulas for name in formula.uses}
        left = [name for name, gradient in self.gradient_names.items() if gradient not in uses]
        if len(left) == len(self.gradient_names):  # each formula is the reference, or gives zeros
            return ()
        return tuple(name for name in left if name not in self.constants)

    @functools.cached_property
    def replays(self) -> tuple[str, ...]:
        """The generators that a formula draws from again."""
        uses = {name for formula in self.formulas + self.tangents for name in formula.uses}
        return tuple(p.name for p in self.signature.arguments if p.code == "G" and p.name in uses)

    @property
    def is_random(self) -> bool:
        return "nondeterministic_seeded" in self.tags

    @property
    def has_repeatable_reference(self) -> bool:
        """Whether a derivative can run it again."""
        return bool(self.has_contract and self.reference and not self.is_random)

    def inputs(self, values: list[Any]) -> list[Any]:
        """The values less those of a generated `.out` overload's outs."""
        return values[: sum(not param.described for param in self.signature.arguments)]

    def call(self, function: Function, values: list[Any]) -> Any:
        """Calls an author's function on the schema's arguments. Like a C kernel, it ignores autocast."""
        args, kwargs = self.signature.split(self.inputs(values))
        with private.autocast_off():
            return function(*args, **kwargs)
