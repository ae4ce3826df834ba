"""Errors in OpenAI's form, the only one whose message its clients show."""

from __future__ import annotations

import logging
from typing import Any

_log = logging.getLogger("ferrule")


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status

    @classmethod
    def of(cls, error: BaseException) -> Refusal:
        """A ValueError is the request's fault."""
        if isinstance(error, cls):
            return error
        if isinstance(error, ValueError):
            return cls(str(error))
        _log.error("a request failed", exc_info=error)
        return cls(f"the request failed: {error}", status=500)

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(self.status)
        code = "model_not_found" if (self.status, self.param) == (404, "model") else code
        return {"error": {"message": str(self)[:2000], "type": kind, "param": self.param, "code": code}}
