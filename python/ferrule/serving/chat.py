"""/v1/chat/completions"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from pydantic import Field

from ferrule.serving import conversation
from ferrule.serving.answers import Delta, Run
from ferrule.serving.errors import Refusal
from ferrule.serving.fields import Answers, Fields, Positive
from ferrule.serving.models import Served
from ferrule.serving.parts import Part, joined
from ferrule.serving.replies import Reply, header
from ferrule.serving.template import Messages
from ferrule.serving.tools import MOST_TOOLS, Form, Function, Name, Schema


class _Text(Fields):
    refused = {"prompt_cache_breakpoint": ()}
    harmless = ("id",)  # which LangChain adds
    type: Literal["text"]
    text: str


class _RefusalText(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _Called(Fields):
    harmless = ("parsed_arguments",)  # which the client's `parse` adds
    name: str
    arguments: str


class _Call(Fields):
    refused = {"custom": ()}
    harmless = ("index",)
    id: str
    type: Literal["function"] = "function"
    function: _Called


class _Message(Fields):
    refused = {"audio": (), "function_call": (), "annotations": ([],)}
    harmless = ("parsed",)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Text | _RefusalText, Field(discriminator="type")]] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] = []
    tool_call_id: str | None = None


class _Tool(Fields):
    refused = {"custom": ()}
    type: Literal["function"]
    function: Function


class _Named(Fields):
    name: Name


class _NamedTool(Fields):
    type: Literal["function"]
    function: _Named


class _Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: list[_NamedTool]


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Body(conversation.Conversation):
    refused = conversation.REFUSED | {
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    harmless = (*conversation.HARMLESS, "metadata", "prediction")
    messages: Annotated[list[_Message], Field(min_length=1, max_length=conversation.MOST_MESSAGES)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Answers = 1
    logprobs: bool = False
    reasoning_effort: conversation.Effort | None = None
    response_format: _Format | None = None
    tools: Annotated[list[_Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[_NamedTool | _AllowedTools, Field(discriminator="type")]
    ) = "auto"


def _messages(given: list[_Message]) -> Messages:
    messages, names = [], dict[str | None, str]()
    for place, own in enumerate(given):
        where = f"messages[{place}]"
        if own.content is None and own.role != "assistant":
            raise Refusal(f"the request lacks {where}.content", f"{where}.content")
        if own.role == "tool" and own.tool_call_id is None:
            raise Refusal(f"the request lacks {where}.tool_call_id", f"{where}.tool_call_id")
        if own.role != "assistant" and (own.tool_calls or own.refusal or own.reasoning_content):
            raise Refusal(
                f"{where} has tool_calls, a refusal or reasoning, so its role must be assistant", where
            )
        texts = [own.content] if isinstance(own.content, str) else [part.text for part in own.content or ()]
        names |= {call.id: call.function.name for call in own.tool_calls}
        optional = {
            "name": own.name or names.get(own.tool_call_id),
            "reasoning_content": own.reasoning_content,
            "tool_call_id": own.tool_call_id,
            "tool_calls": [
                conversation.past_call(c.id, c.function.name, c.function.arguments) for c in own.tool_calls
            ],
        }
        role, content = (
            own.role.replace("developer", "system"),
            "\n".join(filter(None, [*texts, own.refusal])),
        )
        messages.append(
            {"role": role, "content": content} | {key: value for key, value in optional.items() if value}
        )
    return messages


def _form(body: Body) -> Form:
    given, choice, functions = body.response_format, body.tool_choice, [tool.function for tool in body.tools]
    if given and (given.type == "json_schema") != bool(given.json_schema):
        raise Refusal("response_format.json_schema goes with the type json_schema", "response_format")
    schema = given.json_schema or Schema() if given and given.type != "text" else None
    if isinstance(choice, str):
        return Form(functions, choice, not body.parallel_tool_calls, schema)
    if isinstance(choice, _NamedTool):
        form, tools = Form(functions, "required", True, schema), [choice]
    else:
        form = Form(functions, choice.allowed_tools.mode, not body.parallel_tool_calls, schema)
        tools = choice.allowed_tools.tools
    form.allow([tool.function.name for tool in tools])
    return form


def _calls(parts: list[Part], before: int) -> list[dict[str, Any]]:
    """As a stream gives them. `before` calls have begun already."""
    calls: list[dict[str, Any]] = []
    for kind, text, _ in parts:
        if kind == "call":
            function = {"name": text, "arguments": ""}
            calls.append(
                {"index": before, "id": conversation.call_id(), "type": "function", "function": function}
            )
            before += 1
        elif kind == "arguments":
            calls = calls or [{"index": before - 1, "function": {"arguments": ""}}]
            calls[-1]["function"]["arguments"] += text
    return calls


def _said(parts: list[Part], calls_before: int) -> dict[str, Any]:
    said = {
        "content": joined(parts, "content"),
        "reasoning_content": joined(parts, "reasoning"),
        "tool_calls": _calls(parts, calls_before),
    }
    return {key: value for key, value in said.items() if value}


class Chat(Reply):
    def __init__(self, served: Served, body: Body) -> None:
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
        self.body, self.streams = body, body.stream
        self.run: Run = conversation.run_of(
            served,
            body,
            _messages(body.messages),
            _form(body),
            max_tokens=min(filter(None, (body.max_tokens, body.max_completion_tokens)), default=None),
            effort=body.reasoning_effort,
            scores=body.logprobs,
            count=body.n,
        )

    def _choice(self, delta: Delta) -> dict[str, Any]:
        scores = (
            {"content": conversation.logprobs(delta.parts), "refusal": None} if self.body.logprobs else None
        )
        return {"index": delta.index, "logprobs": scores, "finish_reason": delta.finish}

    async def whole(self) -> dict[str, Any]:
        choices = []
        for answer in await self.run.whole():
            said = _said(answer.parts, 0)
            for call in said.get("tool_calls", ()):
                del call["index"]
            message = {"role": "assistant", "content": None if "tool_calls" in said else "", "refusal": None}
            choices.append(self._choice(answer) | {"message": message | said})
        return header("chatcmpl", "chat.completion", self.run.name) | {
            "choices": choices,
            "usage": self.run.usage.body(),
        }

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        chunk = header("chatcmpl", "chat.completion.chunk", self.run.name)
        has_usage = self.body.stream_options.include_usage
        chunk |= {"usage": None} if has_usage else {}
        calls = collections.Counter[int]()
        async with contextlib.aclosing(self.run.deltas(streams=True)) as deltas:
            async for delta in deltas:
                said = _said(delta.parts, calls[delta.index])
                for index in () if calls else range(self.body.n):  # clients need them in this order
                    first = {"delta": {"role": "assistant", "content": ""}}
                    yield chunk | {"choices": [self._choice(Delta(index)) | first]}
                calls[delta.index] += sum(part.kind == "call" for part in delta.parts)
                if said:
                    yield chunk | {"choices": [self._choice(delta) | {"delta": said, "finish_reason": None}]}
                if delta.finish:
                    last = self._choice(Delta(delta.index, finish=delta.finish))
                    yield chunk | {"choices": [last | {"delta": {}}]}
        if has_usage:
            yield chunk | {"choices": [], "usage": self.run.usage.body()}
