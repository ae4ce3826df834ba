"""transformers' handlers, made to refuse what they would ignore or fail on."""

from __future__ import annotations

from typing import Any

import jinja2
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler

# Of the fields that transformers does not use: those that change no answer, and the values that ask for
# nothing.
_HARMLESS = {"metadata", "parallel_tool_calls", "service_tier", "store", "user", "prediction"}
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "tool_choice": ["auto"],
    "response_format": [{"type": "text"}],
    "text": [{"format": {"type": "text"}}],
    "modalities": [["text"]],
    "truncation": ["disabled"],
}
_NUMBERS = dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "seed"), (int,))
_KINDS: dict[str, tuple[type, ...]] = {**_NUMBERS}
_KINDS |= dict.fromkeys(("temperature", "top_p", "frequency_penalty"), (int, float))
_KINDS |= {
    "stream": (bool,),
    "messages": (list,),
    "tools": (list,),
    "suffix": (str,),
    "generation_config": (str,),
}
_KINDS |= dict.fromkeys(("stream_options", "logit_bias", "chat_template_kwargs"), (dict,))
# The chat template's variables share their keywords with the arguments that render it.
_NOT_VARIABLES = {
    "chat_template",
    "conversation",
    "tokenize",
    "return_dict",
    "return_tensors",
    "padding",
    "truncation",
    "max_length",
    "tokenizer_kwargs",
}


class _Strict(BaseHandler):
    def _validate_request(self, body: dict[str, Any]) -> None:
        for name, value in body.items():
            if name in self._unused_fields - _HARMLESS and value and value not in _NEUTRAL.get(name, []):
                raise ValueError(f"this server cannot honour {name}={str(value)[:60]}")
            if value is not None and type(value) not in _KINDS.get(name, [type(value)]):
                raise ValueError(f"{name} must be {_KINDS[name][-1].__name__}, got {str(value)[:60]}")
        for name in _NOT_VARIABLES & set(body.get("chat_template_kwargs") or ()):
            raise ValueError(f"chat_template_kwargs cannot set {name}")
        super()._validate_request(
            {name: value for name, value in body.items() if name not in self._unused_fields}
        )

    def _build_generation_kwargs(self, body: dict[str, Any], *args: Any) -> dict[str, Any]:
        options: dict[str, Any] = super()._build_generation_kwargs(body, *args)
        if body.get("logit_bias"):
            options["sequence_bias"] = {(int(token),): bias for token, bias in body["logit_bias"].items()}
        return options | ({"do_sample": True} if body.get("temperature") else {})

    def get_processor_inputs_from_messages(self, messages: Any, modality: Any) -> Any:  # type: ignore[override]
        for message in messages:
            for part in message["content"] if isinstance(message.get("content"), list) else ():
                if part["type"] not in ("text", "input_text", "output_text"):
                    raise ValueError(f"a message must be text, got {str(part['type'])[:60]}")
        return super().get_processor_inputs_from_messages(messages, modality)

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        try:
            return await super().handle_request(body, request_id)  # type: ignore[misc]
        except KeyError as error:
            raise ValueError(f"the request lacks {error}") from None
        except (
            TypeError,
            AttributeError,
            IndexError,
            OverflowError,
            RecursionError,
            jinja2.TemplateError,
        ) as error:
            raise ValueError(f"the request is malformed: {error}") from None


class Chat(_Strict, ChatCompletionHandler):
    pass


class Completion(_Strict, CompletionHandler):
    pass


class Response(_Strict, ResponseHandler):
    pass


ERRORS = HTTPException, RequestValidationError, ValueError


def error_response(request: Any, error: Exception) -> JSONResponse:
    """In OpenAI's form, the only one whose message its clients show."""
    status, message = getattr(error, "status_code", 400), getattr(error, "detail", error)
    if isinstance(error, RequestValidationError):
        message = f"the body must be a JSON object: {error.errors()[0]['msg']}"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": str(message), "type": kind}}, status)


class BodyLimit:
    def __init__(self, app: Any, most: int) -> None:
        self.app, self.most = app, most

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        messages, size = list[Any](), 0
        while scope["type"] == "http" and (not messages or messages[-1].get("more_body")):
            messages.append(await receive())
            if (size := size + len(messages[-1].get("body", b""))) > self.most:
                error = HTTPException(413, f"a body must have at most {self.most} bytes")
                return await error_response(None, error)(scope, receive, send)

        async def replay() -> Any:
            return messages.pop(0) if messages else await receive()

        return await self.app(scope, replay, send)
