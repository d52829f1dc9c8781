"""Keeps nodes whole for big claims, by sending small ones to nodes that are in use already."""

from collections.abc import Collection, Sequence

from policy.placement.node_info import TOP_SCORE, NodeInfo
from policy.placement.verdict import Verdict

_FLOOR_WITHOUT_DEVICES = 7
"""At the default weight, that outweighs the scheduler's own spreading of a Deployment."""


def scores(
    node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict], drivers: Collection[str], usual: list[int]
) -> list[int]:
    """In place of the `usual` scores, for a policy that packs these drivers' devices.

    The best fit gets all the points and the rest none: any less loses to the scheduler's spreading. Ties go by name,
    so that the pods of a burst agree on a node before the ledger shows any of them.
    """
    taken = {verdict: _taken(verdict, drivers) for verdict in set(verdicts) if not verdict.reason}
    counts = [n.packed if n.packed[0] == n.generation != 0 else _count(n, drivers) for n in node_infos]
    if any(taken.values()):
        _, _, best = min(
            (free - taken[verdict], not verdict.cost.healthy, node_info.node.name)
            for node_info, verdict, (_, _, free) in zip(node_infos, verdicts, counts, strict=True)
            if not verdict.reason
        )
        return [TOP_SCORE if node_info.node.name == best else 0 for node_info in node_infos]
    if len({total > 0 for _, total, _ in counts}) < 2:
        return usual
    span = TOP_SCORE - _FLOOR_WITHOUT_DEVICES
    return [
        0 if total or verdict.reason else _FLOOR_WITHOUT_DEVICES + score * span // TOP_SCORE
        for score, verdict, (_, total, _) in zip(usual, verdicts, counts, strict=True)
    ]


def _taken(verdict: Verdict, drivers: Collection[str]) -> int:
    return len([r for r, _ in verdict.cost.allocated if r.device.pool.driver in drivers and not r.admin])


def _count(node_info: NodeInfo, drivers: Collection[str]) -> tuple[int, int, int]:
    """A shared device is free until its first share is taken."""
    total = free = 0
    for pool, _, device_set, _ in node_info.node_devices.slice_infos:
        if pool.id.driver in drivers:
            total += len(device_set.by_name)
            free += len(device_set.by_name.keys() - pool.uses.keys() - pool.faulty() - pool.tainted())
    node_info.packed = (node_info.generation, total, free)
    return node_info.packed
