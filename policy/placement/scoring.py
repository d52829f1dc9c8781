"""Ranks nodes by what they would have left, requests and claims counted together."""

from collections.abc import Sequence
from operator import attrgetter

from policy.placement.packing import Packer
from policy.placement.verdict import PodCost, Verdict
from policy.state.node_info import TOP_SCORE, NodeInfo, Scale, Scoring

_SCALE = attrgetter("scale")
_RANGE = frozenset(range(TOP_SCORE + 1))
_MAX_SIZES = 512
_ROUNDING = 1e-9
"""Keeps a score of exactly 5 from being floored to 4."""


def scores(node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict], scoring: Scoring) -> list[int]:
    """From 0 to 10, and 0 for a node that does not fit.

    Where only some nodes offer Healthy devices, those gain a point and the others lose one.
    """
    distinct = set(verdicts)
    points = _points(node_infos, verdicts, scoring, distinct)
    if len({verdict.cost.healthy for verdict in distinct if not verdict.reason}) < 2:
        return points
    return [
        min(score + 1, TOP_SCORE) if verdict.cost.healthy and not verdict.reason else max(score - 1, 0)
        for score, verdict in zip(points, verdicts, strict=True)
    ]


def ranks(
    node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict], scoring: Scoring, packer: Packer | None
) -> list[int]:
    """For a plan, the order of nodes that all fit: lower is better.

    Packing's scores single out the best node. These tell all nodes apart, and those of separate calls can be compared.
    """
    points = _points(node_infos, verdicts, scoring, set(verdicts))
    usual = [-score - 2 * verdict.cost.healthy for score, verdict in zip(points, verdicts, strict=True)]
    if not packer:
        return usual
    return [rank * 2 * TOP_SCORE + own for rank, own in zip(packer.ranks(node_infos, verdicts), usual, strict=True)]


def _points(
    node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict], scoring: Scoring, distinct: set[Verdict]
) -> list[int]:
    base, sign = (TOP_SCORE + _ROUNDING, -1.0) if scoring.most_allocated else (_ROUNDING, 1.0)
    if len(distinct) == 1 and not verdicts[0].reason:  # The usual case, and every pod pays for this loop on every node.
        cost = verdicts[0].cost
        start = {scale: base - sign * _points_taken(cost, scale) for scale in set(map(_SCALE, node_infos))}
        points = [int(start[node_info.scale] + sign * node_info.base_score) for node_info in node_infos]
    else:
        points = [
            0 if v.reason else int(base + sign * (node_info.base_score - _points_taken(v.cost, node_info.scale)))
            for node_info, v in zip(node_infos, verdicts, strict=True)
        ]
    if not _RANGE.issuperset(points):  # A pod has landed since the verdicts were made.
        return [min(max(score, 0), TOP_SCORE) for score in points]
    return points


def _points_taken(cost: PodCost, scale: Scale) -> float:
    if (points_taken := cost.points.get(scale)) is None:
        points_taken = sum([cost.total.get(resource, 0) * points for resource, points in scale.points])
        if len(cost.points) < _MAX_SIZES:
            cost.points[scale] = points_taken
    return points_taken
