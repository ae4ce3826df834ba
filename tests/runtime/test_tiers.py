"""Tiers as sets of features, against what the operating system says of the processor."""

import platform
from pathlib import Path

import pytest
import torch

import ferrule
from support import raises

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86's flags")

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
BF16 = AVX512 | {"avx512_vnni", "avx512_bf16"}
# The flags that each needs, its build, and its bits in fr_processor.
TIERS = {
    "portable": (set(), 0, 0),
    "avx2": (AVX2, 1, 1),
    "avx_vnni": (AVX2 | {"avx_vnni"}, 1, 9),
    "avx512": (AVX512, 2, 3),
    "avx512_vnni": (AVX512 | {"avx512_vnni"}, 3, 7),
    "avx512_bf16": (BF16, 3, 23),
    "amx": (BF16 | {"amx_int8", "amx_bf16", "amx_tile"}, 3, 55),
}
EXPERIMENTAL = {"amx"}


@pytest.fixture(autouse=True)
def _same_tier():
    before = ferrule.cpu_tier()
    yield
    ferrule.set_cpu_tier(before)


def fact(name):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        value.strip() for key, _, value in (line.partition(":") for line in lines) if key.strip() == name
    )


def test_the_tiers_are_those_whose_flags_the_processor_has():
    runnable = [name for name, (flags, *_) in TIERS.items() if flags <= set(fact("flags").split())]
    assert ferrule.cpu_tiers(experimental=True) == runnable
    assert ferrule.cpu_tiers() == [name for name in runnable if name not in EXPERIMENTAL]


@pytest.mark.parametrize("cap", [*TIERS, None])
def test_a_cap_gives_the_best_tier_within_it_and_an_experimental_one_only_by_name(cap):
    ferrule.set_cpu_tier(cap)
    within = [name for name in ferrule.cpu_tiers(True) if cap is None or TIERS[name][0] <= TIERS[cap][0]]
    assert ferrule.cpu_tier() == [name for name in within if name == cap or name not in EXPERIMENTAL][-1]
    with raises("must be one of portable, avx2, avx_vnni, avx512", ValueError):
        ferrule.set_cpu_tier("avx3")


def test_a_kernel_sees_a_released_build_and_the_features_of_the_tier(project):
    project.edit(
        "kernel.c",
        "#define FACTOR 2",
        "#define SEEN fr_this_processor(ctx)\n"
        "#define FACTOR (float)(ctx->tier + 10 * SEEN.features + 1000 * (SEEN.family + 100 * SEEN.model) % 9000000)",
    )
    scale = ferrule.load(project.folder).scale
    kind = 1000 * (int(fact("cpu family")) + 100 * int(fact("model"))) % 9000000
    for name in ferrule.cpu_tiers(experimental=True):
        ferrule.set_cpu_tier(name)
        assert scale(torch.ones(1)) == TIERS[name][1] + 10 * TIERS[name][2] + kind
