"""_C_ascend::, vllm-ascend's operators. Its schemas mark tensors that are only read as written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ferrule._torch.builtin import ops
from ferrule.compat.adapter import Adapter, Namespace


def _rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor]:
    return ops.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)


def _inplace_partial_rotary_mul(
    x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, partial_slice: list[int]
) -> None:
    if len(partial_slice) == 2 and partial_slice[0] == partial_slice[1]:
        raise RuntimeError(
            "inplace_partial_rotary_mul: partial_slice must select something, or be [] for the whole head, "
            f"got {list(partial_slice)}"
        )
    span = partial_slice or [0, x.shape[-1] if x.ndim else 0]
    ops.partial_rotary_mul_(x, r1, r2, rotary_mode=rotary_mode, partial_slice=span)


def _shrink(name: str) -> Callable[..., None]:
    return lambda *arguments: getattr(ops, name)(*arguments)


def _expand(name: str) -> Callable[..., Tensor]:
    def expand(*arguments: Any) -> Tensor:
        getattr(ops, name)(*arguments)
        return arguments[-3].clone()  # y, which the schema does not let the result alias

    return expand


def _lora(kind: str, *selectors: str) -> list[Adapter]:
    read = ("x", "weight", *selectors)
    tensors = ", ".join(f"Tensor! {name}" for name in (*read, "y"))
    return [
        Adapter(f"{kind}_shrink({tensors}, float scale) -> ()", _shrink(f"{kind}_shrink"), only_read=read),
        Adapter(
            f"{kind}_expand({tensors}, int slice_offset, int slice_size) -> Tensor",
            _expand(f"{kind}_expand"),
            only_read=read,
        ),
    ]


NAMESPACE = Namespace(
    "vllm_ascend.vllm_ascend_C",
    [
        Adapter(
            "rotary_embedding(Tensor positions, Tensor! query, Tensor! key, int head_size, "
            "Tensor cos_sin_cache, bool is_neox) -> (Tensor query, Tensor key)",
            _rotary_embedding,
            only_read=("query", "key"),
        ),
        Adapter(
            "inplace_partial_rotary_mul(Tensor(a!) x, Tensor r1, Tensor r2, str rotary_mode, "
            "int[] partial_slice) -> ()",
            _inplace_partial_rotary_mul,
        ),
        *_lora("bgmv", "indices"),
        *_lora("sgmv", "lora_indices", "seq_len"),
        Adapter(
            "get_masked_input_and_mask(Tensor input, int org_vocab_start_index, int org_vocab_end_index, "
            "int num_org_vocab_padding, int added_vocab_start_index, int added_vocab_end_index) "
            "-> (Tensor masked_input, Tensor mask)",
            lambda *arguments: ops.get_masked_input_and_mask(*arguments),
        ),
    ],
)
