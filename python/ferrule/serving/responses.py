"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from ferrule.serving import conversation
from ferrule.serving.answers import Delta
from ferrule.serving.errors import Refusal
from ferrule.serving.models import Served
from ferrule.serving.parts import Part, joined
from ferrule.serving.replies import Reply, identifier
from ferrule.serving.response_fields import Body, form_of, messages_of

Event = dict[str, Any]
# For each kind of part: its item's type, and the name of its events.
_KINDS = {
    "content": ("message", "output_text"),
    "reasoning": ("reasoning", "reasoning_text"),
    "call": ("function_call", "function_call_arguments"),
}


class _Item:
    def __init__(self, first: Part, index: int) -> None:
        self.kind, self.text, self.scores = first.kind, "", list[dict[str, Any]]()
        self.type, self.name = _KINDS[first.kind]
        self._fixed: dict[str, Any] = {"type": self.type}
        if self.kind == "call":
            self._fixed |= {"id": identifier("fc_"), "call_id": conversation.call_id(), "name": first.text}
        elif self.kind == "content":
            self._fixed |= {"id": identifier("msg_"), "role": "assistant"}
        else:
            self._fixed |= {"id": identifier("rs_"), "summary": []}
        self._place = {"item_id": self._fixed["id"], "output_index": index}
        self._place |= {} if self.kind == "call" else {"content_index": 0}

    def _part(self) -> dict[str, Any]:
        more = {"annotations": [], "logprobs": [*self.scores]} if self.kind == "content" else {}
        return {"type": self.name, "text": self.text, **more}

    def body(self, status: str) -> dict[str, Any]:
        if self.kind == "call":
            return self._fixed | {"status": status, "arguments": self.text}
        return self._fixed | {"status": status, "content": [] if status == "in_progress" else [self._part()]}

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", **self._place, **fields}

    def _item_event(self, name: str, status: str) -> Event:
        index = self._place["output_index"]
        return {"type": f"response.output_item.{name}", "output_index": index, "item": self.body(status)}

    def open(self) -> Iterator[Event]:
        yield self._item_event("added", "in_progress")
        if self.kind != "call":
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str, scores: list[dict[str, Any]]) -> Event:
        self.text += text
        self.scores += scores
        return self._event(
            f"{self.name}.delta", delta=text, **({"logprobs": scores} if self.kind == "content" else {})
        )

    def close(self, status: str) -> Iterator[Event]:
        if self.kind == "call":
            yield self._event(f"{self.name}.done", arguments=self.text, name=self._fixed["name"])
        else:
            more = {"logprobs": self.scores} if self.kind == "content" else {}
            yield self._event(f"{self.name}.done", text=self.text, **more)
            yield self._event("content_part.done", part=self._part())
        yield self._item_event("done", status)


class Response(Reply):
    def __init__(self, served: Served, body: Body) -> None:
        self.streams, self._numbers = body.stream, itertools.count()
        self.run = conversation.run_of(
            served,
            body,
            messages_of(body),
            form_of(body),
            max_tokens=body.max_output_tokens,
            effort=body.reasoning.effort,
            scores=bool(body.include or body.top_logprobs),
        )
        request = self.run.prompts[0].request
        echoed = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "tool_choice",
            "tools",
        }
        self._fixed = body.model_dump(include=echoed) | {
            "id": identifier("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "store": False,
        }
        self._output = list[dict[str, Any]]()
        self._item: _Item | None = None

    def _state(self, name: str, status: str, **fields: Any) -> Event:
        usual = {"status": status, "output": [*self._output], "error": None, "incomplete_details": None}
        return {"type": f"response.{name}", "response": self._fixed | usual | fields}

    def _close(self, status: str = "completed") -> Iterator[Event]:
        if self._item:
            yield from self._item.close(status)
            self._output.append(self._item.body(status))

    def _add(self, part: Part) -> Iterator[Event]:
        if self._item is None or part.kind == "call" or part.kind not in ("arguments", self._item.kind):
            yield from self._close()
            self._item = _Item(part, len(self._output))
            yield from self._item.open()
        if part.kind != "call" and part.text:
            yield self._item.add(part.text, conversation.logprobs([part]))

    def _end(self, is_cut: bool) -> Iterator[Event]:
        status, usage = "incomplete" if is_cut else "completed", self.run.usage
        if self._item is None:
            yield from self._add(Part("content", ""))
        yield from self._close(status)
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        yield self._state(status, status, usage=counts, incomplete_details=details)

    def _read(self, delta: Delta, is_first: bool) -> Iterator[Event]:
        if is_first:
            yield from (self._state("created", "in_progress"), self._state("in_progress", "in_progress"))
        for kind, group in itertools.groupby(delta.parts, lambda part: part.kind):
            parts = [*group]
            scores = [score for part in parts for score in part.scores]
            for part in parts if kind == "call" else [Part(kind, joined(parts, kind), scores)]:
                yield from self._add(part)
        if delta.finish:
            yield from self._end(delta.finish == "length")

    def _numbered(self, event: Event) -> Event:
        return event | {"sequence_number": next(self._numbers)}

    async def events(self) -> AsyncGenerator[Event, None]:
        is_first = True
        async with contextlib.aclosing(self.run.deltas(self.streams)) as deltas:
            async for delta in deltas:
                for event in self._read(delta, is_first):
                    yield self._numbered(event)
                is_first = False

    async def whole(self) -> dict[str, Any]:
        return [event async for event in self.events()][-1]["response"]

    def failure(self, refusal: Refusal) -> list[Event]:
        error = {"code": "server_error", "message": str(refusal)}
        events = (
            {"type": "error", "param": refusal.param, **error, **refusal.body()},
            self._state("failed", "failed", error=error),
        )
        return [*map(self._numbered, events)]
