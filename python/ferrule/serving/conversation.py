"""What the routes for chats and for responses have in common."""

from __future__ import annotations

import contextlib
import functools
import json
import secrets
import string
from typing import Any, Literal

from ferrule._runtime.engine_abi import MODEL_SCORES
from ferrule.serving.answers import Prompt, Run
from ferrule.serving.errors import Refusal
from ferrule.serving.fields import Alternatives, Sampling
from ferrule.serving.models import Served
from ferrule.serving.parts import THOUGHTS, Part
from ferrule.serving.template import Messages, Template
from ferrule.serving.tools import Form
from ferrule.serving.vocabulary import shown

MOST_MESSAGES = 4096
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
REFUSED: dict[str, tuple[Any, ...]] = {
    "moderation": (),
    "prompt_cache_options": ({}, {"mode": "implicit"}),
    "prompt_cache_retention": ("in_memory",),
    "service_tier": ("auto", "default"),
    "store": (False,),
}
HARMLESS = "prompt_cache_key", "safety_identifier", "user"
_NOT_VARIABLES = "messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"


class Conversation(Sampling):
    parallel_tool_calls: bool = True
    top_logprobs: Alternatives | None = None
    chat_template_kwargs: dict[str, Any] = {}


def call_id() -> str:
    """Mistral's templates take no other form."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def past_call(identifier: str, name: str, arguments: str) -> dict[str, Any]:
    """Templates take the arguments as an object."""
    value: Any = arguments
    with contextlib.suppress(ValueError, RecursionError):  # a model may have written them so
        value = json.loads(arguments or "{}")
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": value}}


def logprobs(parts: list[Part]) -> list[dict[str, Any]]:
    def entry(piece: bytes, score: float | None) -> dict[str, Any]:
        return {"token": shown(piece), "logprob": score, "bytes": [*piece]}

    return [
        entry(own.piece, own.log_probability)
        | {"top_logprobs": [entry(*other) for other in own.alternatives]}
        for part in parts
        for own in part.scores
    ]


def _variables(body: Conversation, template: Template, effort: Effort | None) -> dict[str, Any]:
    for name in filter(body.chat_template_kwargs.__contains__, _NOT_VARIABLES):
        raise Refusal(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    thinks = any(map(template.knows, THOUGHTS))
    for name, value in body.chat_template_kwargs.items():
        is_so = name in ("enable_thinking", "thinking") and value is False and not thinks
        if not (is_so or template.has_variable(name)):
            raise Refusal(f"the model's chat template has no variable {name!r:.60}", "chat_template_kwargs")
    own: dict[str, Any] = {}
    if effort == "none" and template.has_variable("enable_thinking"):
        own["enable_thinking"] = False
    elif effort and template.honours(effort):
        own["reasoning_effort"] = effort
    elif effort and (effort != "none" or thinks):
        raise Refusal(
            f"the model's chat template cannot honour the reasoning_effort {effort!r}", "reasoning_effort"
        )
    return own | body.chat_template_kwargs


def _instructed(messages: Messages, instructions: list[str]) -> Messages:
    """In the last message of the user's, since not every template has a system message."""
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not instructions or not users:
        return [{"role": "system", "content": text} for text in instructions] + messages
    own = messages[users[-1]]
    told = own | {"content": "\n\n".join([*instructions, own["content"]])}
    return [*messages[: users[-1]], told, *messages[users[-1] + 1 :]]


def run_of(
    served: Served,
    body: Conversation,
    messages: Messages,
    form: Form,
    *,
    max_tokens: int | None,
    effort: Effort | None,
    scores: bool,
    count: int = 1,
) -> Run:
    generator = served.generator
    text, template = generator.text, generator.template
    text.template(has_tools=False)
    form.check(generator)
    tools = (
        [function.shown(template.shows_references) for function in form.functions]
        if form.functions and template.takes_tools
        else None
    )
    messages = _instructed(messages, form.instructions(generator))
    rendered = template.render(messages, tools, _variables(body, template, effort))
    request = generator.request(text.encode(rendered, False), body, max_tokens, count, served.adapter)
    # A base model's generation config may not know the token that ends a turn.
    if (
        not body.ignore_eos
        and (end := text.token_of(str(text.special_tokens.get("eos_token", "")))) is not None
    ):
        request.stop_tokens = [*request.stop_tokens, end]
    if scores:
        request.scores, request.alternatives = MODEL_SCORES, body.top_logprobs or 0
    grammar = form.grammar(generator, rendered)
    if grammar and (body.ignore_eos or body.min_tokens):
        name = "ignore_eos" if body.ignore_eos else "min_tokens"
        raise Refusal(f"{name} cannot be honoured under a schema, which ends the answer", name)
    prompt = Prompt(
        request, functools.partial(form.new_reader, generator, rendered), has_schema=bool(form.schema)
    )
    return Run(served.name, generator, [prompt], count, body.stops, grammar)
