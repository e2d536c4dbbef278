"""The failures that are told in one line, without a traceback."""


class StartupError(Exception):
    """Baton cannot start as configured. The message is one line that names the cause."""


class RequestError(Exception):
    """One request cannot be served as written."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class ModelError(Exception):
    """The model computed NaN or infinity for one request. Another worker would do the same."""


class AbortedError(Exception):
    """An operator, or the request's own caller, has ended it."""

    def __init__(self, message: str = "The request was aborted.") -> None:
        super().__init__(message)


class WorkerFailure(Exception):
    """A running worker has lost a rank or hung, and must exit."""
