"""Makes many API calls, several at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from extender.kube.errors import ApiError

T = TypeVar("T")

CALLS_AT_ONCE = 16
_FIRST_CALLS = 3
"""Each may need a new connection, and filter waits for every TLS handshake. Each answer allows one more at a time."""


async def call_each(call: Callable[[T], Awaitable[object]], items: Collection[T], at_once: int = CALLS_AT_ONCE) -> None:
    """After the first failure it starts no more calls, lets the others end, and raises."""
    if not items:
        return
    remaining, errors, starts = iter(items), list[ApiError](), asyncio.Semaphore(_FIRST_CALLS)

    async def work() -> None:
        async with starts:
            for item in remaining:
                if errors:
                    return
                try:
                    await call(item)
                except ApiError as error:
                    errors.append(error)
                starts.release()

    await asyncio.gather(*(work() for _ in range(min(at_once, len(items)))))
    if errors:
        raise errors[0]
