"""Exports `paged_step`, which takes the engine's batches. src/engine/exported.c runs it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferrule._capture.export import Functions, NotExportable, Session, Variant
from ferrule._capture.nodes import Node
from ferrule._capture.record import Record
from ferrule._capture.sizes import Size, number_of
from ferrule.models.caches import paging
from ferrule.models.export.probes import redrawn, tokens_for
from ferrule.models.generation import step

PAGE_SIZE = 64
# The rows of each sequence, and how many of them are wanted.
_PROBES = ([(12, 11), (3, 3)], [(1, 1)], [(5, 1)], [(3, 3)], [(1, 1), (1, 1)], [(2, 2)], [(2, 1)])
_UNUSUAL = [(23, 5), (1, 1), (7, 1), (4, 4), (1, 1)]


def _describe(record: Record, parts: Sequence[Any], length: Size, capacity: Size) -> Session:
    """A session's capacity is its number of pages, and its length that of recurrent states."""
    symbols: dict[int, Size] = {}
    states: dict[Node, tuple[Hashable, int] | Tensor] = {}
    ((_, _, _, bound),), (pages,) = record.reads, parts
    forms = [form for buffer in pages.buffers for form in buffer.forms(capacity, PAGE_SIZE, 0)]
    forms += [((length, *pool.shape[1:]), 0) for pool in pages.pools]
    for index, (node, (dims, held)) in enumerate(zip(bound, forms, strict=True)):
        symbols |= zip(map(number_of, record.first_dims[node]), dims, strict=True)
        states[node] = held if isinstance(held, Tensor) else (("pages", index), held)
    return Session(symbols, states)


def _call(
    model: Any, functions: Functions, pages: paging.Pages, rows: dict[str, Tensor]
) -> tuple[Variant, Tensor]:
    if not pages.pools:
        del rows["sources"], rows["targets"]
    return functions.call("paged_step", functools.partial(step.logits_of, model), rows, [pages], _describe)


def logits_in_pieces(
    model: Any, functions: Functions, layout: step.Layout, pieces: Sequence[Tensor]
) -> Tensor:
    """After each piece of one sequence. The first is its prompt."""
    pages, start, logits = layout.new_pages(2, PAGE_SIZE, len(pieces) + 1), 0, []
    for index, (tokens,) in enumerate(pieces):
        count = len(tokens)
        rows = {
            "tokens": tokens.tolist(),
            "positions": [*range(start, start := start + count)],
            "sequences": [0] * count,
            "wanted": [count - 1],
            "tables": [[0, 1]],
            "prompt_lengths": [pieces[0].shape[1]],
            "sources": [index - 1],
            "targets": [-1] * (count - 1) + [index],
        }
        logits.append(_call(model, functions, pages, {n: torch.tensor(row) for n, row in rows.items()})[1][0])
    return torch.stack(logits)


def _probe(
    model: Any, functions: Functions, pages: paging.Pages, spans: list[tuple[int, int]], width: int = 2
) -> Variant:
    counts, wanted = torch.tensor(spans).T
    sequences, positions = (
        torch.arange(len(spans)).repeat_interleave(counts),
        torch.cat([*map(torch.arange, counts)]),
    )
    rows = {
        "tokens": tokens_for(model, 1, len(positions))[0].clone(),
        "positions": positions,
        "sequences": sequences,
        "wanted": (positions >= (counts - wanted)[sequences]).nonzero()[:, 0].clone(),
        "tables": torch.arange(len(spans))[:, None].repeat(1, width),
        "prompt_lengths": counts - wanted + 1,
        "sources": torch.full_like(counts, -1),
        "targets": torch.where(positions + 1 == counts[sequences], sequences, -1),
    }
    return _call(model, functions, pages, rows)[0]


def add(model: Any, functions: Functions) -> step.Layout | str:
    """Or else why it can only take one sequence at a time."""
    before = len(functions.variants)
    try:
        layout = step.layout_of(model)
        pages = layout.new_pages(len(_UNUSUAL) + 1, PAGE_SIZE, len(_UNUSUAL) + 2)
        variants = {redrawn(_probe, model, functions, pages, spans) for spans in _PROBES}
        if redrawn(_probe, model, functions, pages, _UNUSUAL, 3) in variants and all(
            max(v.thresholds(), default=0) <= 2 for v in variants
        ):
            return layout
        reason = "its code branches on the number of rows"  # which would make a request depend on its batch
    except (step.Unpageable, NotExportable) as refusal:
        reason = str(refusal)
    del functions.variants[before:]
    return reason
