"""The errors that the endpoint sends to its clients, in OpenAI's shape."""

from typing import Any, Self

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class ApiError(Exception):
    """A request that can't be answered. `param` names the field of the request that is at fault."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def context_too_long(cls, limit: int, num_tokens: int | None, advice: str) -> Self:
        # Frameworks recognize this error by the words "maximum context length", and then shorten their history.
        length = "more" if num_tokens is None else f"{num_tokens} tokens"
        return cls(
            f"This model's maximum context length is {limit} tokens, including the reply, but the messages have "
            f"{length}. {advice}",
            code=CONTEXT_LENGTH_EXCEEDED,
            param="messages",
        )

    def as_json(self) -> dict[str, Any]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}
