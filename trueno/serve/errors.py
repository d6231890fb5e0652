"""What went wrong, as a status, and a body in OpenAI's or Anthropic's form."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException

from trueno.core.errors import (
    InvalidValueError,
    OutOfMemoryError,
    QueueFullError,
    StateError,
    TruenoError,
)
from trueno.llm.text.lengths import TooLongError

log = logging.getLogger("trueno.serve")

#: The first that fits counts.
_STATUSES = {QueueFullError: 429, StateError: 503, InvalidValueError: 400, OutOfMemoryError: 400}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(TruenoError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status, {})

    @property
    def openai_body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        details = {"message": str(self), "type": "server_error" if self.status >= 500 else kind}
        return {"error": details | {"param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"type": "api_error" if self.status >= 500 else kind, "message": str(self)}
        return {"type": "error", "error": details}


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, error.detail)
        refusal.headers = dict(error.headers or {})
        return refusal
    if isinstance(error, TooLongError):
        # Agents know by OpenAI's words, by Anthropic's or by the code when to shorten a chat.
        message = f"This model's maximum context length is {error.context} tokens, and the prompt"
        return Refusal(400, f"{message} is too long: {error}", code="context_length_exceeded")
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    if status == 500:  # The error's own text may quote the request, so it stays out of the log.
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("%s, raised at:\n%s", type(error).__name__, frames)
    message = str(error) if isinstance(error, TruenoError) else "an internal error; see the log"
    return Refusal(status, message)
