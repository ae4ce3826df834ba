"""/v1/embeddings and /v1/rerank"""

from __future__ import annotations

import asyncio
import base64
from typing import Annotated, Any, Literal

import numpy
from pydantic import Field

from ferrule._run.encoding import Encoder, Item
from ferrule._run.native import Array
from ferrule.serving import fields, metrics
from ferrule.serving.batcher import Batcher
from ferrule.serving.errors import Refusal
from ferrule.serving.fields import MOST_ITEMS, Count, Fields, Positive
from ferrule.serving.models import Served
from ferrule.serving.replies import Reply, identifier

MOST_BYTES = 8 << 20
_Text = Annotated[str, Field(max_length=1 << 18)]
_ITEMS = Field(min_length=1, max_length=MOST_ITEMS)


class _Truncating(fields.Body):
    harmless = ("user",)
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's way to ask for it

    @property
    def truncates(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None


class EmbeddingBody(_Truncating):
    input: (
        _Text
        | Annotated[list[_Text], _ITEMS]
        | Annotated[list[Count], Field(min_length=1)]
        | Annotated[list[list[Count]], _ITEMS]
    ) = Field(union_mode="left_to_right")
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None


class _Document(Fields):
    text: _Text


class RerankBody(_Truncating):
    query: Annotated[str, Field(max_length=1 << 14)]
    documents: Annotated[list[_Text | _Document], Field(max_length=MOST_ITEMS)]
    top_n: Count = 0
    return_documents: bool = True


def _from_tokens(encoder: Encoder, given: list[list[int]], body: EmbeddingBody) -> list[Item]:
    """Clients send tiktoken's tokens, which would be read as other words. The model's own can be told by the
    special ones around them."""
    around, first, size = (
        encoder.text.encode(""),
        encoder.text.encode("a"),
        encoder.text.tokenizer.get_vocab_size(),
    )
    count = next((place for place, token in enumerate(around) if token != first[place]), len(around))
    start, end, limit = around[:count], around[count:], encoder.settings["max_length"]
    if body.prompt_name is not None:
        raise Refusal("prompt_name cannot be honoured for tokens", "prompt_name")
    for ids in given:
        if not (around and ids[:count] == start and ids[len(ids) - len(end) :] == end and max(ids) < size):
            raise Refusal(
                "input must be texts, or the tokens of this model's own tokenizer with its special ones; "
                "LangChain's OpenAIEmbeddings sends texts with check_embedding_ctx_length=False",
                "input",
            )
    if body.truncates and limit:
        is_left = encoder.settings["truncation_side"] == "left"
        given = [
            ids
            if len(ids) <= limit
            else start + ids[count - limit :]
            if is_left
            else ids[: limit - len(end)] + end
            for ids in given
        ]
    encoder.check(items := [*map(Item, given)], "input")
    return items


class _Encoding(Reply):
    def __init__(self, name: str, batcher: Batcher, items: list[Item]) -> None:
        self.name, self.batcher, self.items = name, batcher, items

    def _body(self, rows: Array) -> dict[str, Any]:
        raise NotImplementedError

    async def whole(self) -> dict[str, Any]:
        rows, tokens = await self.batcher(self.items), sum(len(item.ids) for item in self.items)
        if not numpy.isfinite(rows).all():
            raise Refusal("the model's results are not finite", status=500)
        metrics.count_tokens(self.name, tokens, 0, 0)
        body = await asyncio.to_thread(self._body, rows) if len(rows) > 64 else self._body(rows)
        return {
            "object": "list",
            "model": self.name,
            **body,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class Embeddings(_Encoding):
    def __init__(self, served: Served, body: EmbeddingBody) -> None:
        self.body, encoder = body, served.embedder.encoder
        (width,) = encoder.settings["shape"]
        if (body.dimensions or 0) > width:
            raise Refusal(
                f"dimensions must be at most the model's {width}, got {body.dimensions}", "dimensions"
            )
        given: list[Any] = (
            [body.input] if isinstance(body.input, str) or isinstance(body.input[0], int) else body.input
        )
        if isinstance(given[0], str):
            items = encoder.tokenize(given, body.truncates, "input", encoder.prompt(body.prompt_name))
        else:
            items = _from_tokens(encoder, given, body)
        super().__init__(served.name, served.embedder, items)

    def _body(self, rows: Array) -> dict[str, Any]:
        if (self.body.dimensions or rows.shape[1]) < rows.shape[1]:
            is_unit = abs(numpy.linalg.norm(rows, axis=1, keepdims=True) - 1) < 1e-4
            rows = rows[:, : self.body.dimensions]
            rows = rows / numpy.where(is_unit, numpy.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12), 1)
        is_text = self.body.encoding_format == "base64"
        vectors = (
            base64.b64encode(row.astype("<f4").tobytes()).decode() if is_text else row.tolist()
            for row in rows
        )
        return {
            "data": [
                {"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(vectors)
            ]
        }


class Reranking(_Encoding):
    def __init__(self, served: Served, body: RerankBody) -> None:
        self.body, self.texts = body, [own if isinstance(own, str) else own.text for own in body.documents]
        if (size := sum(len(body.query) + len(text) for text in self.texts)) > MOST_BYTES:
            raise Refusal(
                f"the pairs of query and documents may have {MOST_BYTES} characters, got {size}", "documents"
            )
        pairs = [(body.query, text) for text in self.texts]
        super().__init__(
            served.name, served.reranker, served.reranker.encoder.tokenize(pairs, body.truncates, "documents")
        )

    def _body(self, rows: Array) -> dict[str, Any]:
        results = [
            {"index": index, "relevance_score": float(rows[index])}
            | ({"document": {"text": self.texts[index]}} if self.body.return_documents else {})
            for index in numpy.argsort(-rows, kind="stable")[: self.body.top_n or None].tolist()
        ]
        return {"id": identifier("rerank-"), "results": results}
