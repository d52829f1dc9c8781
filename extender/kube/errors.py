"""How a call to the API server fails."""

from contextlib import suppress
from typing import Self

import orjson


class ApiError(Exception):
    """A call to the API server that failed, or whose outcome is unknown."""

    def __init__(self, status: int, message: str, *, sent: bool = True, retry_after: float = 0) -> None:
        """`status` is 0 when no answer came."""
        super().__init__(message)
        self.status, self.retry_after = status, retry_after
        self.definite = not sent or 400 <= status < 500
        """The request certainly had no effect."""

    @property
    def outdated(self) -> bool:
        """The object has changed or gone, so our cache is merely behind."""
        return self.status in (404, 409)

    @classmethod
    def from_answer(cls, status: int, body: bytes, retry_after: str | None) -> Self:
        message = ""
        with suppress(orjson.JSONDecodeError, TypeError, KeyError):
            message = f": {orjson.loads(body)['message']}"
        seconds = int(retry_after) if retry_after and retry_after.isdecimal() else 0
        return cls(status, f"the API server answered {status}{message}", retry_after=seconds)
