"""Against the real ExecuTorch. `make bench` runs this in an environment that has it."""

import itertools

import pytest
import torch

import ferrule
from ferrule.compat import executorch, llama
from support import python

real = torch.ops.llama
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True, scope="module")
def _installed():
    torch.manual_seed(0)
    ferrule.compat.install()
    assert hasattr(real, "fallback"), "the real package did not load"


def test_every_schema_is_upstreams():
    for namespace, table in (("llama", llama.NAMESPACE), ("executorch", executorch.NAMESPACE)):
        for adapter in table.adapters:
            name = f"{namespace}::{adapter.schema.partition('(')[0]}"
            assert not ferrule._torch.registry.operator_named(name).defined
            assert str(ferrule._torch.private.find_operator(name)._schema) == str(
                torch._C.parse_schema(f"{namespace}::{adapter.schema}")
            )


def ours(name):
    return next(
        adapter.function for adapter in llama.NAMESPACE.adapters if adapter.schema.startswith(f"{name}(")
    )


MODES = list(itertools.product([(1, 300), (7, 0), (130, 41)], ["causal", "open", "mask"]))


def options(count, mode):
    return (torch.randn(count, 400) if mode == "mask" else None, 0.0, mode == "causal", None)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("place", "mode"), MODES)
def test_attention(dtype, place, mode):
    count, start = place
    q, k, v, *caches = (
        torch.randn(2, rows, heads, 64).to(dtype)
        for rows, heads in ((count, 6), (count, 2), (count, 2), (400, 2), (400, 2))
    )
    theirs, rest = [cache.clone() for cache in caches], options(count, mode)
    wanted = real.sdpa_with_kv_cache.out(q, k, v, *theirs, start, count, *rest, out=torch.empty_like(q))
    tolerance = {"rtol": TOLERANCES[dtype], "atol": TOLERANCES[dtype]}
    torch.testing.assert_close(
        ours("sdpa_with_kv_cache")(q, k, v, *caches, start, count, *rest), wanted, **tolerance
    )
    assert all(map(torch.equal, caches, theirs))
    wanted = real.custom_sdpa.out(q, *caches, start, *rest, out=torch.empty_like(q))
    torch.testing.assert_close(ours("custom_sdpa")(q, *caches, start, *rest), wanted, **tolerance)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(("place", "mode"), MODES)
def test_quantized_attention(heads_first, place, mode):
    count, start = place
    shapes = [
        (2, heads, rows, 64) if heads_first else (2, rows, heads, 64)
        for rows, heads in ((count, 6), (400, 2), (400, 2))
    ]
    parts = [ferrule.ops.quantize_per_token(torch.randn(shape)) for shape in shapes]
    arguments = (
        *(part[0] for part in parts),
        start,
        *options(count, mode),
        *(t for part in parts for t in part[1:]),
        heads_first,
    )
    torch.testing.assert_close(
        ours("custom_quantized_sdpa")(*arguments),
        real.custom_quantized_sdpa(*arguments),
        rtol=1e-5,
        atol=1e-5,
    )


def test_cache_updates():
    value, caches, indices = (
        torch.randn(2, 5, 3, 4),
        torch.zeros(2, 2, 9, 3, 4),
        torch.tensor([[1, 8, 1, 0, 3], [4, 4, 4, 5, 6]]),
    )
    for name, rest in (("update_cache", (4,)), ("update_cache_with_indices", (0, indices))):
        ours(name)(value, caches[0], *rest)
        getattr(real, name)(value, caches[1], *rest)
        assert torch.equal(*caches)


def test_its_own_python_can_be_imported_after_ours():
    program = (
        "import ferrule; ferrule.compat.install(); from executorch.extension.llm.custom_ops import custom_ops"
    )
    assert python(f"{program}; print(hasattr(custom_ops, 'custom_sdpa'))").stdout == "True\n"
