"""Runs texts, or pairs of them, through a function that gives one row for each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from ferrule._run.native import Array, Programs
from ferrule._run.text import Text

_MOST_TOKENS = 1024  # in a batch, with its padding. More only leave the processor's cache
_RUN_TOKENS = 8  # one more run costs about as much as this many tokens


class Item(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int] | int = 0
    skipped: int = 0  # tokens of a prompt, which a model may leave out of its pooling


class Encoder:
    def __init__(self, programs: Programs, text: Text, function: str, settings: Mapping[str, Any]) -> None:
        self.programs, self.text, self.function, self.settings = programs, text, function, settings

    @functools.cached_property
    def _truncating(self) -> Any:
        tokenizer = self.text.new_tokenizer()
        tokenizer.enable_truncation(self.settings["max_length"], direction=self.settings["truncation_side"])
        return tokenizer

    def prompt(self, name: str | None) -> str:
        prompts = self.settings["prompts"]
        if name is not None and name not in prompts:
            raise ValueError(f"embed: prompt_name must be one of {[*prompts]}, got {name!r:.60}")
        return prompts.get(name or self.settings["default_prompt_name"]) or ""

    def check(self, items: Sequence[Item], name: str) -> None:
        limit = self.settings["max_length"]
        for index, item in enumerate(items):
            if limit and len(item.ids) > limit:
                raise ValueError(
                    f"{name}[{index}] makes {len(item.ids)} tokens, but the model reads {limit}; "
                    "split it, or pass truncate=True to drop the rest"
                )
            if not item.ids:
                raise ValueError(f"{name}[{index}] makes no token")

    def tokenize(
        self, texts: Sequence[str] | Sequence[tuple[str, str]], truncate: bool, name: str, prompt: str = ""
    ) -> list[Item]:
        """`name` is that of the texts, for a message. Only single texts take a prompt."""
        ids = self.text.encode(prompt) if prompt else []
        skipped = len(ids) - bool(ids and ids[-1] in self.settings["special_ids"])
        tokenizer = self._truncating if truncate and self.settings["max_length"] else self.text.tokenizer
        encodings = tokenizer.encode_batch_fast([prompt + t if isinstance(t, str) else t for t in texts])
        items = [Item(encoding.ids, encoding.type_ids, skipped) for encoding in encodings]
        self.check(items, name)
        return items

    def _batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """The longest first. An item is padded only if that costs less than another run."""
        batch: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            width = lengths[batch[0] if batch else index]
            is_full = not self.settings["batches"] or (len(batch) + 1) * width > _MOST_TOKENS
            if batch and (is_full or width - lengths[index] > _RUN_TOKENS):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _inputs(self, items: Sequence[Item]) -> dict[str, Array]:
        ids, types, mask, pooled = numpy.zeros((4, len(items), len(items[0].ids)), numpy.int64)
        ids[:] = self.settings["pad_token_id"]
        for row, item in enumerate(items):
            count = len(item.ids)
            ids[row, :count], types[row, :count], mask[row, :count] = item.ids, item.types, 1
            pooled[row, item.skipped : count] = 1
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types, "pooling_mask": pooled}
        return {name: arrays[name] for name in self.settings["inputs"]}

    def __call__(self, items: Sequence[Item]) -> Array:
        rows = numpy.zeros((len(items), *self.settings["shape"]), numpy.float32)
        with self.programs.session() as session:
            for batch in self._batches([len(item.ids) for item in items]):
                rows[batch] = session.run(self.function, self._inputs([items[i] for i in batch]))
        return rows
