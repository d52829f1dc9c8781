"""A node whose cards are each offered whole and in equal parts, which share the card's counters."""

from extender.sandbox import objects
from tests.support.builders import DRIVER


def partitioned(node, cards=1, parts=2):
    """The devices are `card-0`, `card-0-part-0` and so on."""
    counters, devices = [], []
    for card in (f"card-{n}" for n in range(cards)):
        blocks = {f"block-{n}": {"value": "1"} for n in range(parts)}
        counters.append({"name": card, "counters": blocks})
        draws = {card: blocks} | {f"{card}-part-{n}": {block: blocks[block]} for n, block in enumerate(blocks)}
        devices += [
            objects.device(name, consumesCounters=[{"counterSet": card, "counters": own}])
            for name, own in draws.items()
        ]
    return [objects.node(node), objects.resource_slice(node, DRIVER, devices, sharedCounters=counters)]
