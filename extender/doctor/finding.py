"""The result of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A status other than `ok` always comes with a fix."""

    status: Literal["ok", "warn", "fail"]
    message: str
    fix: str = ""
