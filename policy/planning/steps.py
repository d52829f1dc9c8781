"""Long work as a generator of short steps, so that whoever runs it can let the verbs in between."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from policy.devices.pools import Expired, OutOfTime
from policy.placement.evaluator import never

T = TypeVar("T")
U = TypeVar("U")

Steps = Generator[bool, None, T]
"""It yields between two steps: True if the last ran out of time and will be repeated. No result depends on time."""
_ITEMS_PER_STEP = 32


def step(compute: Callable[[], T]) -> Steps[T]:
    """Repeats one computation until it ends in time. Selector results are cached, so each try gets further."""
    stalled = False
    while True:
        yield stalled
        try:
            return compute()
        except OutOfTime:
            stalled = True


def each(compute: Callable[[T], U], items: Iterable[T]) -> Steps[list[U]]:
    """For computations that are too short to be steps of their own."""
    results: list[U] = []
    for item in items:
        if not len(results) % _ITEMS_PER_STEP:
            yield False
        while True:
            try:
                results.append(compute(item))
                break
            except OutOfTime:
                yield True
    return results


def finish(steps: Steps[T], expired: Expired = never) -> T:
    """Takes all the steps at once. It raises OutOfTime, and gives no result, if they go on past `expired`."""
    try:
        while not (next(steps) or expired()):
            pass
    except StopIteration as end:
        result: T = end.value
        return result
    steps.close()
    raise OutOfTime
