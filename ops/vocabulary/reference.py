"""Vocabulary masking in plain PyTorch."""

import torch
from torch import Tensor


def get_masked_input_and_mask(
    input: Tensor,
    org_vocab_start_index: int,
    org_vocab_end_index: int,
    num_org_vocab_padding: int,
    added_vocab_start_index: int,
    added_vocab_end_index: int,
) -> tuple[Tensor, Tensor]:
    ids = input.long().contiguous()
    original = (ids >= org_vocab_start_index) & (ids < org_vocab_end_index)
    added = (ids >= added_vocab_start_index) & (ids < added_vocab_end_index)
    first_added_row = org_vocab_end_index - org_vocab_start_index + num_org_vocab_padding
    rows = torch.where(added, ids - added_vocab_start_index + first_added_row, ids - org_vocab_start_index)
    return (rows * (original | added)).to(input.dtype), ~(original | added)


def sample_tokens(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    largest, greedy = logits.amax(1, keepdim=True), temperatures[:, None] == 0
    weights = ((logits.double() - largest) / temperatures[:, None].where(~greedy, 1)).exp()
    ordered, order = logits.sort(1, descending=True)
    least = ordered.gather(
        1, top_ks[:, None].where(top_ks[:, None] > 0, logits.shape[1]).clamp(max=logits.shape[1]) - 1
    )
    weights = weights.where(greedy | (logits >= least), 0)
    mass = weights.gather(1, order).cumsum(1)
    least = ordered.gather(1, (mass < top_ps[:, None] * mass[:, -1:]).sum(1, keepdim=True))
    weights = weights.where(greedy | (logits >= least), 0)
    mass = weights.cumsum(1)
    drawn = ((mass <= uniforms[:, None] * mass[:, -1:]) & (mass < mass[:, -1:])).sum(1, keepdim=True)
    tokens = drawn.where(~greedy, logits.argmax(1, keepdim=True)).where(largest.isfinite(), 0)
    chances = weights.gather(1, tokens) / mass[:, -1:]
    return tokens[:, 0], chances.log().where(largest.isfinite(), torch.nan)[:, 0].to(logits.dtype)
