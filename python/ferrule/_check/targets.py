"""Where `ferrule check` runs kernels. It keeps its inputs, references and comparisons on the CPU."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ferrule._runtime import abi, tiers
from ferrule._torch import bridge, registry
from ferrule._torch.definition import Definition
from ferrule._torch.operator import COMPOSITE, Extension
from ferrule._torch.signature import Signature, map_tensors, tensors

Call = Callable[[list[Any]], Any]


class Fault(Exception):
    """The device found the kernel at fault. The message is a finding."""


class Untried(Exception):
    """The target cannot take this case. The message says what is then not covered."""


class Target:
    """The CPU, in each of its tiers."""

    backends: tuple[str, ...] = ("CPU", COMPOSITE)
    option = "--tier"  # that repeats one variant
    is_cpu = is_pytorch = True
    aligns = False  # whether some cases should suit wide loads

    def __init__(self, variants: list[str]) -> None:
        self.variants = variants

    def obstacle(self, definition: Definition) -> str | None:
        """Why the operator is skipped. With no C kernel at all, the reference is the kernel."""
        is_served = not definition.backends or any(key in self.backends for key in definition.backends)
        return None if is_served else f"it has no {self.backends[0]} kernel"

    def begin(self, entry: dict[str, Any], definition: Definition) -> None:
        """In the process that runs this operator's cases."""

    def differentiated(self, definition: Definition) -> set[str]:
        return {name for formula in definition.formulas for name in formula.inputs}

    def select(self, variant: str) -> None:
        tiers.set_cpu_tier(variant)

    def run(self, call: Call, signature: Signature, values: list[Any]) -> Any:
        return call(values)


CURRENT_TIER = Target([])


def cpu(tier: str | None, tiered: bool) -> Target:
    available, current = tiers.cpu_tiers(experimental=True), tiers.cpu_tier()
    if tier and tier not in available:
        raise ValueError(f"this processor's tiers are {', '.join(available)}, not {tier!r}")
    capped = [*(name for name in available[: available.index(current)] if name in tiers.cpu_tiers()), current]
    return Target([tier] if tier else capped if tiered else capped[-1:])


class _Device(Target):
    backends: tuple[str, ...] = ("CUDA",)
    option = ""
    aligns, is_cpu = True, False

    def obstacle(self, definition: Definition) -> str | None:
        return super().obstacle(definition) if definition.backends else "it has no CUDA kernel"


class Simulated(_Device):
    """From now on, this process runs the CUDA kernels of a library that was built for it, on CPU tensors."""

    def __init__(self, shared_object: Path, names: list[str]) -> None:
        super().__init__(["forward order", "reverse order", "shuffled order"])
        self.path, self.library = shared_object, ctypes.CDLL(str(shared_object))
        self.library.fr_simulator_finding.restype = ctypes.c_char_p
        bridge.lib.fr_torch_intercept(self.library.fr_simulator_host, self.library.fr_simulator_call)
        for op in map(registry.operator_named, names):
            # The dispatcher must send CPU tensors to C. There the simulator takes the call, not this kernel.
            native = abi.Op.from_buffer_copy(op.definition.native)
            native.kernels[:] = [native.kernels[0] or native.kernels[1], None, None, None]
            registry.extend([Extension(native, op.definition.digest)])

    def select(self, variant: str) -> None:
        self.library.fr_simulator_order(self.variants.index(variant))

    def place(self, offset: re.Match[str]) -> str:
        """The innermost line that is the author's, and the kernel's own."""
        try:
            found = subprocess.run(
                ["addr2line", "-i", "-e", self.path, offset[1]], capture_output=True, check=False
            )
        except OSError:
            return f"{self.path.name}+0x{offset[1]}"
        lines = [line.partition(" (")[0] for line in os.fsdecode(found.stdout).splitlines()]
        own = [os.path.basename(line) for line in lines if "/include/ferrule/" not in line] or lines
        return " from ".join(dict.fromkeys([*own[:1], *own[-1:]]))

    def run(self, call: Call, signature: Signature, values: list[Any]) -> Any:
        try:
            return call(values)
        except RuntimeError:
            finding = self.library.fr_simulator_finding()
            if finding is None:
                raise
        raise Fault(re.sub(r"\{([0-9a-f]+)\}", self.place, finding.decode(errors="replace")))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Gpu(_Device):
    backends = ("CUDA", COMPOSITE)

    def __init__(self) -> None:
        # Each operator gets a fork, which CUDA allows only if this process has never started it.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        if not torch.cuda.is_available():
            raise RuntimeError(
                "--device cuda needs a GPU and a build of PyTorch for it; try --device simulated"
            )
        super().__init__(["cuda"])

    def select(self, variant: str) -> None:
        torch.cuda.init()

    def run(self, call: Call, signature: Signature, values: list[Any]) -> Any:
        """A tensor goes with all its storage, and that comes back, so that stray writes show."""

        def send(t: torch.Tensor) -> torch.Tensor:
            if t.requires_grad:
                return t.cuda()
            return (
                _bytes_of(t).cuda().view(t.dtype).as_strided(t.shape, t.stride(), t.storage_offset()).detach()
            )

        def fetch(t: torch.Tensor) -> torch.Tensor:
            return (
                t.cpu()
                if t.requires_grad
                else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t)
            )

        sent = [torch.device("cuda") if isinstance(v, torch.device) else map_tensors(send, v) for v in values]
        try:
            returned = call(sent)
        finally:
            self.synchronize()
        for param, value, moved in zip(signature.arguments, values, sent, strict=True):
            for here, there in zip(tensors(value), tensors(moved), strict=True):
                if there.requires_grad or here.shape != there.shape:
                    if param.written:
                        (here if here.shape == there.shape else here.resize_(there.shape)).copy_(there)
                else:
                    _bytes_of(here).copy_(_bytes_of(there))
        return signature.pack([map_tensors(fetch, result) for result in signature.unpack(returned)])

    def synchronize(self) -> None:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise Fault(f"crash: {str(error).partition(chr(10))[0]}") from None
