"""What a chat asks its answer to be: text, JSON or calls. Gives the grammar, and the reader."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from ferrule.serving import calls, parts
from ferrule.serving.errors import Refusal
from ferrule.serving.fields import Fields
from ferrule.serving.generator import Generator
from ferrule.serving.grammar import json_rule, literal

MOST_TOOLS, MOST_FORCED_CALLS = 128, 16
Name = Annotated[str, Field(pattern=f"^{calls.NAME}$", max_length=128)]
_NO_ARGUMENTS: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """Their schema. If it lists them, a model may not make up others."""
        given = self.parameters or _NO_ARGUMENTS
        if given.get("type", "object") != "object":
            raise Refusal(f"the parameters of {self.name} must have the type object", "tools")
        is_plain = "properties" in given and not given.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        is_plain = is_plain and all(key in given["properties"] for key in given.get("required", ()))
        return {"type": "object", **({"additionalProperties": False} if is_plain else {}), **given}

    def shown(self) -> dict[str, Any]:
        """Templates take the parts that a request may leave out for granted."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        own = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": own}


class Schema(Fields):
    harmless = ("name", "strict")  # every schema is obeyed
    description: str | None = None
    content: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


@dataclasses.dataclass
class Form:
    functions: list[Function]
    mode: Literal["none", "auto", "required"]
    is_single: bool
    schema: Schema | None

    def __post_init__(self) -> None:
        if len({function.name for function in self.functions}) < len(self.functions):
            raise Refusal("each of the tools needs a name of its own", "tools")
        if self.mode == "required" and not self.functions:
            raise Refusal("tool_choice asks for a call, but there are no tools", "tool_choice")
        self.functions = [] if self.mode == "none" else self.functions
        self.mode = self.mode if self.functions else "none"

    def allow(self, names: list[str]) -> None:
        for name in {*names} - {function.name for function in self.functions}:
            raise Refusal(f"tool_choice names {name!r:.60}, which is not among the tools", "tool_choice")
        self.functions = [function for function in self.functions if function.name in names]
        self.__post_init__()

    @property
    def is_strict(self) -> bool:
        return self.mode == "auto" and (
            bool(self.schema) or any(function.strict for function in self.functions)
        )

    def check(self, generator: Generator) -> None:
        template, advice = generator.template, "; name a function in tool_choice, or make it 'required'"
        if self.mode != "auto":
            return
        if not template.takes_tools:
            raise Refusal(
                f"the model's chat template has no tools, so it cannot choose among them{advice}", "tools"
            )
        if template.has_unknown_calls or (self.is_strict and template.opening is None):
            raise Refusal(
                f"this server does not know how the model writes its calls to tools{advice}", "tools"
            )
        if self.schema and template.opening == calls.BARE:
            raise Refusal("this model's calls to tools cannot be told from a response_format's JSON", "tools")

    def instructions(self, generator: Generator) -> list[str]:
        """What the template cannot tell the model."""
        said = [self.schema.description] if self.schema and self.schema.description else []
        if self.functions and not generator.template.takes_tools:
            listed = json.dumps(
                [function.shown()["function"] for function in self.functions], ensure_ascii=False
            )
            said.append(f'Call one of these functions, as {{"name": ..., "arguments": ...}}:\n{listed}')
        return said

    def _call_rules(self) -> list[str]:
        heads = [literal(f'{{"name": {literal(function.name)}, "arguments": ') for function in self.functions]
        schemas = [
            f.arguments if f.strict or self.mode == "required" else {"type": "object"} for f in self.functions
        ]
        rules = ["call: " + " | ".join(f'{head} arguments_{n} "}}"' for n, head in enumerate(heads))]
        rules += [f"arguments_{n}: {json_rule(schema)}" for n, schema in enumerate(schemas)]
        more = "" if self.is_single else f'(", " call){{0,{MOST_FORCED_CALLS - 1}}}'
        return [*rules, f'calls: "[" call {more} "]"']

    def _chosen_rules(self, generator: Generator) -> list[str]:
        """Text, and calls in JSON within the model's own markers."""
        opening, marker = generator.template.opening or calls.BARE, generator.grammars.marker
        if opening == calls.BARE:
            return [r"answer: call | /\s*[^{\[\s](?s:.*)/"]
        closing = marker(calls.BLOCKS[opening]) if calls.BLOCKS[opening] else ""
        block = (
            f"block: SPACE? (call | calls) SPACE? {closing}" if closing else "block: SPACE? (call | calls)"
        )
        more = "" if self.is_single else f"(SPACE? {marker(opening)} block)*"
        if self.schema:
            return [f"answer: content | {marker(opening)} block {more}", block]
        return [f"answer: /(?s:.*)/ | text block {more}", block, generator.grammars.through("text", opening)]

    def grammar(self, generator: Generator, closing: str | None) -> str | None:
        """`closing` ends the reasoning that the prompt has opened."""
        if self.mode == "required":
            rules = [f"answer: {'call' if self.is_single else 'call | calls'}", *self._call_rules()]
        elif self.is_strict:
            rules = [*self._chosen_rules(generator), *self._call_rules()]
        elif self.schema:
            rules = ["answer: content"]
        else:
            return None
        rules += (
            [f"content: {json_rule(self.schema.content)}"] if self.schema and self.mode != "required" else []
        )
        rules += [generator.grammars.through("thought", closing)] if closing else []
        first = "thought SPACE?" if closing else '" "?' if generator.vocabulary.drops_first_space else ""
        return "\n".join([f"start: {first} answer", r"SPACE: /[ \n]{1,2}/", *rules])

    def new_reader(self, generator: Generator, closing: str | None) -> parts.Reader:
        rest = parts.ForcedCalls() if self.mode == "required" else parts.Reader()
        if self.mode == "auto":
            own = generator.template.opening or calls.BARE
            blocks: Mapping[str, str] = {own: calls.BLOCKS[own]} if self.is_strict else calls.BLOCKS
            schemas = {function.name: function.parameters or {} for function in self.functions}
            rest = parts.ChosenCalls(schemas, blocks, self.is_single)
        return parts.Thoughts(rest, closing)
