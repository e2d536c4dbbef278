"""What can go wrong with a request, in terms that every API can put in its own shape."""

import logging
from dataclasses import dataclass
from http import HTTPStatus

from baton_core.errors import AbortedError, ModelError, RequestError
from baton_gateway import limits
from baton_gateway.store.records import StoreError

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it, which no client library retries


class UnavailableError(Exception):
    """No worker can serve the request just now, or the one that was serving it failed."""


class OverloadedError(Exception):
    def __init__(self, message: str = "Every worker's queue is full. Try again shortly.") -> None:
        super().__init__(message)


class RateLimitError(Exception):
    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class UnauthorizedError(Exception):
    pass


class ForbiddenError(Exception):
    pass


class DeadlineError(Exception):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"The request did not end within this server's limit of {seconds:g} s.")


class StalledError(Exception):
    def __init__(self, subject: str) -> None:
        super().__init__(f"The {subject} stalled for the limit of {limits.SILENCE_SECONDS} s.")


class TooLargeError(RequestError):
    pass


class NotFoundError(RequestError):
    pass


class ContextOverflowError(RequestError):
    """Clients compact their history when they find OpenAI's or Anthropic's words for this."""

    def __init__(self, limit: int, prompt_tokens: int, wanted: int, *, exact: bool = True) -> None:
        count = prompt_tokens if exact else f"more than {prompt_tokens}"
        message = (
            f"This model's maximum context length is {limit} tokens, but this request has "
            f"{count} prompt tokens and asks for {wanted} more."
        )
        field = "max_tokens"
        if prompt_tokens >= limit:
            message += f" The prompt is too long: {prompt_tokens} tokens > {limit - 1} maximum."
            field = "prompt"
        super().__init__(message, field, "context_length_exceeded")


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    message: str
    field: str | None = None
    code: str | None = None
    retry_seconds: int = 1

    @property
    def headers(self) -> dict[str, str]:
        match self.status:
            case HTTPStatus.UNAUTHORIZED:
                return {"www-authenticate": "Bearer"}
            case HTTPStatus.TOO_MANY_REQUESTS | HTTPStatus.SERVICE_UNAVAILABLE:
                return {"retry-after": str(self.retry_seconds)}
        return {}


def describe(error: Exception) -> Failure:
    """What to tell the caller. An unexpected error goes to the log instead."""
    match error:
        case TooLargeError():
            return Failure(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error), error.field, error.code)
        case NotFoundError():
            return Failure(HTTPStatus.NOT_FOUND, str(error), error.field, error.code)
        case RequestError():
            return Failure(HTTPStatus.BAD_REQUEST, str(error), error.field, error.code)
        case StalledError():
            return Failure(HTTPStatus.REQUEST_TIMEOUT, str(error))
        case ModelError():
            return Failure(HTTPStatus.INTERNAL_SERVER_ERROR, str(error), code="model_error")
        case OverloadedError():
            return Failure(HTTPStatus.TOO_MANY_REQUESTS, str(error), code="overloaded")
        case RateLimitError(retry_seconds=seconds):
            status = HTTPStatus.TOO_MANY_REQUESTS
            return Failure(status, str(error), code="rate_limit_exceeded", retry_seconds=seconds)
        case UnauthorizedError():
            return Failure(HTTPStatus.UNAUTHORIZED, str(error), code="invalid_api_key")
        case ForbiddenError():
            return Failure(HTTPStatus.FORBIDDEN, str(error), code="forbidden")
        case AbortedError():
            return Failure(CLIENT_LEFT, str(error), code="aborted")
        case DeadlineError():
            return Failure(HTTPStatus.GATEWAY_TIMEOUT, str(error), code="timeout")
        case UnavailableError() | StoreError():
            return Failure(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    log.error("A request failed", exc_info=error)
    return Failure(HTTPStatus.INTERNAL_SERVER_ERROR, "The gateway failed; its log says why.")
