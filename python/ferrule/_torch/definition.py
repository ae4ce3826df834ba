"""What one loaded version of an operator consists of. Reloading swaps it as a whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule._runtime import abi
from ferrule._torch import private
from ferrule._torch.signature import Signature

Function = Callable[..., Any]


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
    batchable: tuple[str, ...] = ()  # the arguments whose leading dimensions every output has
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

    def inputs(self, values: list[Any]) -> list[Any]:
        """The values less those of a generated `.out` overload's outs."""
        return values[: sum(not param.described for param in self.signature.arguments)]

    def call(self, function: Function, values: list[Any]) -> Any:
        """Calls an author's function on the schema's arguments. Like a C kernel, it ignores autocast."""
        args, kwargs = self.signature.split(self.inputs(values))
        with private.autocast_off():
            return function(*args, **kwargs)
