"""Runs texts, or pairs of them, through a function that gives one row for each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

from ferrule._run.native import Array, Programs
from ferrule._run.text import Text

_MOST_TOKENS = 4096  # in a batch, with its padding
_MOST_PADDING = 1.25


class Encoder:
    def __init__(self, programs: Programs, text: Text, function: str, settings: Mapping[str, Any]) -> None:
        self.programs, self.text, self.function, self.settings = programs, text, function, settings

    @functools.cached_property
    def _truncating(self) -> Any:
        tokenizer = self.text.new_tokenizer()
        tokenizer.enable_truncation(self.settings["max_length"], direction=self.settings["truncation_side"])
        return tokenizer

    def _encode(self, items: Sequence[Any], truncate: bool) -> list[Any]:
        limit = self.settings["max_length"]
        encodings = [
            *map(
                (self._truncating if truncate and limit else self.text.tokenizer).encode,
                *zip(*items, strict=True),
            )
        ]
        for index, encoding in enumerate(encodings):
            if limit and len(encoding) > limit:
                raise ValueError(
                    f"texts[{index}] makes {len(encoding)} tokens, but the model reads {limit}; "
                    "split it, or pass truncate=True to drop the rest"
                )
            if not len(encoding):
                raise ValueError(f"texts[{index}] makes no token")
        return encodings

    def _batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Of like lengths, the longest first."""
        batch: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            width = lengths[batch[0]] if batch else 0
            is_full = not self.settings["batches"] or (len(batch) + 1) * width > _MOST_TOKENS
            if batch and (is_full or width > _MOST_PADDING * lengths[index] + 4):
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _inputs(self, encodings: Sequence[Any], skipped: int) -> dict[str, Array]:
        ids, types, mask = numpy.zeros((3, len(encodings), len(encodings[0])), numpy.int64)
        ids[:] = self.settings["pad_token_id"]
        for row, encoding in enumerate(encodings):
            count = len(encoding)
            ids[row, :count], types[row, :count], mask[row, :count] = encoding.ids, encoding.type_ids, 1
        pooled = mask.copy()
        pooled[:, :skipped] = 0
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types, "pooling_mask": pooled}
        return {name: arrays[name] for name in self.settings["inputs"]}

    def __call__(self, items: Sequence[tuple[str, ...]], truncate: bool, skipped: int = 0) -> Array:
        """`skipped` tokens at the start of each are a prompt, which a model may leave out of its pooling."""
        rows = numpy.zeros((len(items), *self.settings["shape"]), numpy.float32)
        if items:
            encodings = self._encode(items, truncate)
            with self.programs.session() as session:
                for batch in self._batches([*map(len, encodings)]):
                    rows[batch] = session.run(
                        self.function, self._inputs([encodings[i] for i in batch], skipped)
                    )
        return rows
