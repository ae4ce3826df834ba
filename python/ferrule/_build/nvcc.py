"""Where nvcc is, and which GPUs it builds for."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
from collections.abc import Sequence

ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
# The names that PyTorch takes there.
_FAMILIES = {
    "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
_CHOOSES = re.compile(r"(-arch|--gpu-architecture|-gencode|--generate-code)(=|$)")


def nvcc() -> str | None:
    return shutil.which(os.environ.get("NVCC") or "nvcc") or shutil.which(
        f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"
    )


def gpus() -> list[tuple[int, int]]:
    """Each GPU's compute capability. NVML gives it without starting CUDA, which would rule out a fork."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2():
        return []
    found, count, device, major, minor = (
        [],
        ctypes.c_uint(),
        ctypes.c_void_p(),
        ctypes.c_int(),
        ctypes.c_int(),
    )
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if not nvml.nvmlDeviceGetHandleByIndex_v2(
            index, ctypes.byref(device)
        ) and not nvml.nvmlDeviceGetCudaComputeCapability(device, ctypes.byref(major), ctypes.byref(minor)):
            found.append((major.value, minor.value))
    nvml.nvmlShutdown()
    return found


def architectures() -> list[str]:
    """Those of TORCH_CUDA_ARCH_LIST, or else of the GPUs present, as in "8.0" and "9.0+PTX"."""
    given = os.environ.get(ARCH_LIST, "").replace(";", " ").split()
    if given and given != ["native"]:
        return [arch for word in given for arch in _FAMILIES.get(word, word).split(";")]
    present = [f"{major}.{minor}" for major, minor in sorted(set(gpus()))]
    return [*present[:-1], *(f"{newest}+PTX" for newest in present[-1:])]


def architecture_flags(wanted: Sequence[str], own_flags: Sequence[str]) -> list[str]:
    """None if the manifest chooses for itself."""
    if any(map(_CHOOSES.match, own_flags)):
        return []
    flags = []
    for arch in wanted:
        parts = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", arch, re.ASCII)
        if not parts:
            raise ValueError(f"{ARCH_LIST} must list architectures such as 8.0 or 9.0+PTX, but has {arch!r}")
        number = parts[1] + parts[2]
        flags += [
            f"-gencode=arch=compute_{number},code={kind}_{number}"
            for kind in ("sm", "compute")[: 2 if parts[3] else 1]
        ]
    return list(dict.fromkeys(flags))
