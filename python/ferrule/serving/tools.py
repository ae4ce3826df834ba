"""What a chat asks its answer to be: text, JSON or calls. Gives the grammar, and the reader."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ferrule.serving import calls, parts, schemas
from ferrule.serving.errors import Refusal
from ferrule.serving.fields import Fields
from ferrule.serving.generator import Generator
from ferrule.serving.grammar import json_rule, literal
from ferrule.serving.template import has_closed_thought, open_thought

MOST_TOOLS, MOST_FORCED_CALLS = 128, 16
Name = Annotated[str, Field(pattern=f"^{calls.NAME}$", max_length=128)]
_Schema = Annotated[dict[str, Any], AfterValidator(schemas.checked)]
_NO_ARGUMENTS: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: _Schema | None = None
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

    def shown(self, with_references: bool = True) -> dict[str, Any]:
        """Templates take the parts that a request may leave out for granted."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        parameters = parameters if with_references else schemas.inlined(parameters)
        own = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": own}


class Schema(Fields):
    harmless = ("name", "strict")  # every schema is obeyed
    description: str | None = None
    content: _Schema = Field(default={"type": "object"}, alias="schema")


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
        if self.schema and "content" in self.schema.model_fields_set and self.mode != "required":
            shown = json.dumps(self.schema.content, ensure_ascii=False)
            said.append(f"Answer in JSON that obeys this schema, with the keys in its order:\n{shown}")
        if self.functions and not generator.template.takes_tools:
            listed = json.dumps(
                [function.shown()["function"] for function in self.functions], ensure_ascii=False
            )
            said.append(f'Call one of these functions, as {{"name": ..., "arguments": ...}}:\n{listed}')
        return said

    def _call_rules(self) -> list[str]:
        heads = [literal(f'{{"name": {literal(function.name)}, "arguments": ') for function in self.functions]
        arguments = [
            f.arguments if f.strict or self.mode == "required" else {"type": "object"} for f in self.functions
        ]
        rules = ["call: " + " | ".join(f'{head} arguments_{n} "}}"' for n, head in enumerate(heads))]
        rules += [f"arguments_{n}: {json_rule(schema)}" for n, schema in enumerate(arguments)]
        more = "" if self.is_single else f'(", " call){{0,{MOST_FORCED_CALLS - 1}}}'
        return [*rules, f'listed: call {more} "]"', 'calls: "[" listed']

    def _chosen_rules(self, generator: Generator, thoughts: Mapping[str, str]) -> list[str]:
        """Text, and calls in JSON within the model's own markers."""
        blocks, marker = generator.template.blocks, generator.grammars.marker
        # A thought must not pass for text, in which a marker begins a call.
        others = "".join(f" & ~(/\\s*/ {literal(own)} /(?s:.*)/)" for own in thoughts)
        if calls.BARE in blocks:
            return ["answer: call | TEXT", r"TEXT: /\s*[^{\[\s](?s:.*)/" + others]
        answers, rules = ["content" if self.schema else "TEXT"], [f"TEXT: /(?s:.*)/{others}"]
        for n, (opening, closing) in enumerate(blocks.items()):
            rest = "" if self.is_single else f"(SPACE? {marker(opening)} block_{n})?"
            rest = f"(SPACE? {marker(closing)} {rest})?" if closing else rest
            rules.append(
                f"block_{n}: SPACE? {'listed' if opening.endswith('[') else '(call | calls)'} {rest}"
            )
            rules.append(generator.grammars.through(f"text_{n}", opening, "TEXT"))
            answers.append(f"{marker(opening) if self.schema else f'text_{n}'} block_{n}")
        return [f"answer: {' | '.join(answers)}", *rules]

    def grammar(self, generator: Generator, prompt: str) -> str | None:
        template, grammars = generator.template, generator.grammars
        # The reasoning that may come first. The prompt may have opened it already.
        thoughts = {key: own for key, own in template.thoughts.items() if template.knows(key)}
        if (closing := open_thought(prompt)) or has_closed_thought(prompt):
            thoughts = {}
        if self.mode == "required":
            rules = [f"answer: {'call' if self.is_single else 'call | calls'}", *self._call_rules()]
        elif self.is_strict:
            rules = [*self._chosen_rules(generator, thoughts), *self._call_rules()]
        elif self.schema:
            rules = ["answer: content"]
        else:
            return None
        if self.schema and self.mode != "required":
            rules.append(f"content: {json_rule(self.schema.content)}")
        starts = [] if closing else ["answer"]
        for n, (opening, own) in enumerate(({"": closing} if closing else thoughts).items()):
            rules += [grammars.through(f"thought_{n}", own)] if own else []
            starts.append(f"{grammars.marker(opening)} {f'thought_{n}' if own else ''} SPACE? answer")
        first = '" "?' if generator.vocabulary.drops_first_space and not closing else ""
        return "\n".join([f"start: {first} ({' | '.join(starts)})", r"SPACE: /[ \n]{1,2}/", *rules])

    def new_reader(self, generator: Generator, prompt: str) -> parts.Reader:
        rest = parts.ForcedCalls() if self.mode == "required" else parts.Reader()
        if self.mode == "auto":
            blocks = generator.template.blocks if self.is_strict else calls.BLOCKS
            arguments = {function.name: function.parameters or {} for function in self.functions}
            rest = parts.ChosenCalls(arguments, blocks, self.is_single, are_first=bool(self.schema))
        return parts.Thoughts(rest, generator.template.thoughts, open_thought(prompt))
