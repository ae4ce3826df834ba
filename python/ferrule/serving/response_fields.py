"""The body of /v1/responses, as messages and a form."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ferrule.serving import conversation
from ferrule.serving.errors import Refusal
from ferrule.serving.fields import Fields, Positive
from ferrule.serving.template import Messages
from ferrule.serving.tools import MOST_TOOLS, Form, Function, Name, Schema


class _Text(Fields):
    refused = {"prompt_cache_breakpoint": ()}
    harmless = ("annotations", "logprobs", "parsed")
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _RefusalText(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Content = str | list[Annotated[_Text | _RefusalText, Field(discriminator="type")]]


class _Message(Fields):
    harmless = ("id", "status", "phase")
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(Fields):
    refused = {"async": (False,), "caller": ({"type": "direct"},), "namespace": ()}
    harmless = ("id", "status", "parsed_arguments")
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(Fields):
    refused = {"caller": ({"type": "direct"},), "namespace": ()}
    harmless = ("id", "status")
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: _Content


class _Thought(Fields):
    refused = {"encrypted_content": ()}
    harmless = ("id", "status")
    type: Literal["reasoning"]
    summary: _Content = ""
    content: _Content = ""


def _typed(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


_Item = Annotated[_Message | _Call | _Result | _Thought, Field(discriminator="type"), BeforeValidator(_typed)]


class _Tool(Function):
    refused = {
        "async": (False,),
        "allowed_callers": (["direct"],),
        "defer_loading": (False,),
        "output_schema": (),
    }
    type: Literal["function"]


def _flat(tool: Any) -> Any:
    """A tool may also have the form of a chat's."""
    is_nested = (
        isinstance(tool, dict) and tool.keys() == {"type", "function"} and isinstance(tool["function"], dict)
    )
    return tool["function"] | {"type": tool["type"]} if is_nested else tool


class _Named(Fields):
    type: Literal["function"]
    name: Name


class _Allowed(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_Named]


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"]


class _TextOptions(Fields):
    refused = {"verbosity": ("medium",)}
    format: _Format | None = None


class _Reasoning(Fields):
    refused = {
        "context": ("auto",),
        "experimental": (),
        "generate_summary": (),
        "mode": ("standard",),
        "summary": (),
    }
    effort: conversation.Effort | None = None


class Body(conversation.Conversation):
    refused = conversation.REFUSED | {
        "access_programs": (),
        "background": (False,),
        "background_options": (),
        "context_management": ([],),
        "conversation": (),
        "image": (),
        "previous_response_id": (),
        "prompt": (),
        "storage_routing": (),
        "truncation": ("disabled",),
    }
    harmless = (*conversation.HARMLESS, "max_tool_calls")  # which limits only tools that a server runs itself
    input: str | Annotated[list[_Item], Field(min_length=1, max_length=conversation.MOST_MESSAGES)]
    instructions: str | None = None
    include: list[Literal["message.output_text.logprobs"]] = []
    max_output_tokens: Positive | None = None
    metadata: dict[str, str] = {}
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    text: _TextOptions = Field(default_factory=_TextOptions)
    tools: Annotated[list[Annotated[_Tool, BeforeValidator(_flat)]], Field(max_length=MOST_TOOLS)] = []
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[_Named | _Allowed, Field(discriminator="type")]
    ) = "auto"


def _text(content: _Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def messages_of(body: Body) -> Messages:
    messages: Messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if isinstance(body.input, str):
        return [*messages, {"role": "user", "content": body.input}]
    names: dict[str, str] = {}
    for item in body.input:
        if isinstance(item, _Result):
            name = {"name": own} if (own := item.name or names.get(item.call_id)) else {}
            messages.append(
                {"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id, **name}
            )
            continue
        if isinstance(item, _Message) and item.role != "assistant":
            messages.append(
                {"role": item.role.replace("developer", "system"), "content": _text(item.content)}
            )
            continue
        # One turn's reasoning, text and calls are items of their own.
        last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        if last is None or (not isinstance(item, _Call) and (last["content"] or "tool_calls" in last)):
            messages.append(last := {"role": "assistant", "content": ""})
        if isinstance(item, _Call):
            names[item.call_id] = item.name
            last.setdefault("tool_calls", []).append(
                conversation.past_call(item.call_id, item.name, item.arguments)
            )
        elif isinstance(item, _Thought):
            last["reasoning_content"] = last.get("reasoning_content", "") + _text(
                item.content or item.summary
            )
        else:
            last["content"] = _text(item.content)
    return messages


def form_of(body: Body) -> Form:
    given, choice, is_single = body.text.format, body.tool_choice, not body.parallel_tool_calls
    if given and (given.type == "json_schema") != ("content" in given.model_fields_set):
        raise Refusal("text.format.schema goes with the type json_schema", "text.format")
    schema, functions = given if given and given.type != "text" else None, list[Function](body.tools)
    if isinstance(choice, str):
        return Form(functions, choice, is_single, schema)
    if isinstance(choice, _Named):
        form, named = Form(functions, "required", True, schema), [choice]
    else:
        form, named = Form(functions, choice.mode, is_single, schema), choice.tools
    form.allow([tool.name for tool in named])
    return form
