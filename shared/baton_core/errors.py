"""The two kinds of failure that are the user's to fix."""


class StartupError(Exception):
    """Baton cannot start as configured. The message is one line that names the cause."""


class RequestError(Exception):
    """One request cannot be served as written."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code
