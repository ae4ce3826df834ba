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
