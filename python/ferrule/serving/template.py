"""A conversation as a prompt. Templates silently drop what they do not know, so each prompt is checked."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from ferrule._run.text import Text
from ferrule.serving import calls
from ferrule.serving.parts import THOUGHTS

Messages = list[dict[str, Any]]
_MARK = f"m{secrets.token_hex(4)}x"
_ID = "a1b2c3d4e"
_PROBE = {"city": "Oslo", "days": 3}
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "-"},
        "days": {"type": "integer", "description": "-"},
    },
    "required": ["city", "days"],
}
_HELLO: dict[str, Any] = {"role": "user", "content": "Hello"}


def _tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": "-", "parameters": _PROBE_SCHEMA}}


def _without(message: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name != key}


def _merge_system(messages: Messages) -> Messages:
    first = [*itertools.takewhile(lambda message: message["role"] == "system", messages)]
    merged = {"role": "system", "content": "\n\n".join(message["content"] for message in first)}
    return [merged, *messages[len(first) :]] if first else messages


def _split_calls(messages: Messages) -> Messages:
    return [
        each
        for m in messages
        for each in (
            [_without(m, "tool_calls"), m | {"content": ""}] if m["content"] and "tool_calls" in m else [m]
        )
    ]


def _spell_calls(messages: Messages) -> Messages:
    def spelt(message: dict[str, Any]) -> str:
        lines = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        return "\n".join(filter(None, [message["content"], *lines]))

    return [_without(message, "tool_calls") | {"content": spelt(message)} for message in messages]


def _results_from_user(messages: Messages) -> Messages:
    result: Messages = []
    for is_tool, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_tool:
            result.append({"role": "user", "content": "\n".join(f"Result: {m['content']}" for m in group)})
        else:
            result += group
    return result


def _as_parts(messages: Messages) -> Messages:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


# Other ways to say the same, for a template that loses the first. The least change comes first.
_WAYS: list[tuple[Callable[[Messages], Messages], ...]] = [
    (),
    (_merge_system,),
    (_merge_system, _as_parts),
    (_merge_system, _split_calls),
    (_merge_system, _spell_calls),
    (_merge_system, _spell_calls, _results_from_user),
]


def _marked(messages: Messages) -> tuple[Messages, list[str]]:
    """With a mark for each text and call, since a template may rightly trim or escape them."""
    names: list[str] = []

    def mark(name: str) -> str:
        names.append(name)
        return f"{_MARK}{len(names) - 1}x"

    marked = [dict(message) for message in messages]
    for own in marked:
        own["content"] = own["content"] and mark(f"the text of a message with the role {own['role']}")
        if "tool_calls" in own:
            own["tool_calls"] = [
                call | {"function": call["function"] | {"name": mark("a tool call")}}
                for call in own["tool_calls"]
            ]
    return marked, names


class Template:
    def __init__(self, text: Text) -> None:
        self.text = text

    def knows(self, word: str) -> bool:
        return any(word in template for template in self.text.templates.values())

    def _probe(self, messages: Messages, **variables: Any) -> str:
        with contextlib.suppress(ValueError):
            return self.text.render(messages, **variables)
        return ""

    def warm(self) -> None:
        self._probe([_HELLO])

    @functools.cached_property
    def _tools_in_system(self) -> bool:
        """As Phi-4's takes them."""
        return _MARK in self._probe([{"role": "system", "content": "-", "tools": _MARK}, _HELLO])

    @functools.cached_property
    def takes_tools(self) -> bool:
        return _MARK in self._probe([_HELLO], tools=[_tool(_MARK)]) or self._tools_in_system

    @functools.cached_property
    def _shows_names(self) -> bool:
        return _MARK in self._probe([_HELLO | {"name": _MARK}])

    @functools.cached_property
    def _written_call(self) -> str:
        """A call as the template writes it, with all that follows. Empty if it writes none."""
        call = {"id": _ID, "type": "function", "function": {"name": _MARK, "arguments": _PROBE}}
        messages: Messages = [
            {"role": "user", "content": _ID},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        text = self._probe(messages, tools=[_tool("other")], add_generation_prompt=False).partition(_ID)[2]
        return text if _MARK in text else ""

    @functools.cached_property
    def opening(self) -> str | None:
        """That of the model's own calls, if calls.py can read them."""
        text, wanted = self._written_call, [(_MARK, json.dumps(_PROBE))]
        if not text:
            return next((opening for opening in calls.BLOCKS if opening and self.knows(opening)), None)
        starts = [(text.rfind(each, 0, text.index(_MARK)), each) for each in calls.BLOCKS if each]
        starts = sorted((place + len(each), each) for place, each in starts if place >= 0)
        starts += [(found.start(), calls.BARE) for found in re.finditer(r"[\[{]", text[: text.index(_MARK)])]
        for (start, opening), end in itertools.product(starts, range(text.index(_MARK), len(text) + 1)):
            # A call with no marker that we know has only a turn's special tokens before it.
            is_marked = opening == calls.BARE and re.search(
                r"(?i)(tool|call|function)\w*\W{0,4}$", text[:start]
            )
            if not is_marked and calls.parse(opening, text[start:end], {_MARK: _PROBE_SCHEMA}) == wanted:
                return opening
        return None

    @property
    def has_unknown_calls(self) -> bool:
        return bool(self._written_call) and self.opening is None

    def _render(self, messages: Messages, way: Any, tools: Any, variables: Mapping[str, Any]) -> str:
        messages = functools.reduce(lambda own, change: change(own), way, messages)
        if tools and self._tools_in_system:
            has_system = messages[0]["role"] == "system"
            first = messages[0] if has_system else {"role": "system", "content": ""}
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages = [first | {"tools": listed}, *messages[has_system:]]
        return self.text.render(messages, **{**variables, "tools": tools or None})

    def render(self, messages: Messages, tools: Any, variables: Mapping[str, Any]) -> str:
        if any("name" in m for m in messages) and not self._shows_names:
            messages = [
                m | {"content": f"{m['name']}: {m['content']}"} if "name" in m and m["role"] != "tool" else m
                for m in messages
            ]
        (marked, names), errors = _marked(messages), []
        for way in _WAYS:
            try:
                text = self._render(marked, way, tools, variables)
                kept = {*map(int, re.findall(rf"{_MARK}(\d+)x", text))}
                if lost := [name for number, name in enumerate(names) if number not in kept]:
                    raise ValueError(f"the model's chat template drops {lost[0]}")
                return self._render(messages, way, tools, variables)
            except ValueError as error:
                errors.append(error)
        raise errors[0]


def open_thought(prompt: str) -> str | None:
    """The closing of the reasoning that the prompt ends by opening."""
    return next(
        (closing for opening, closing in THOUGHTS.items() if closing and prompt.rstrip().endswith(opening)),
        None,
    )
