"""A gauge that is worked out at each scrape."""

from collections.abc import Mapping
from typing import NamedTuple


class Gauge(NamedTuple):
    """Its `samples` are by the values of its `labels`."""

    name: str
    meaning: str
    labels: list[str]
    samples: Mapping[tuple[str, ...], float]


def single(name: str, meaning: str, value: float) -> Gauge:
    return Gauge(name, meaning, [], {(): value})
