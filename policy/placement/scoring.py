"""Ranks nodes by what they would have left, requests and claims counted together."""

from collections.abc import Sequence

from policy.placement.node_info import TOP_SCORE, NodeInfo, Scale, Scoring
from policy.placement.verdict import PodCost, Verdict

_MAX_SIZES = 512
_ROUNDING = 1e-9
"""Keeps a score of exactly 5 from being floored to 4."""


def scores(node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict], scoring: Scoring) -> list[int]:
    """From 0 to 10, and 0 for a node that does not fit.

    Where only some nodes offer Healthy devices, those gain a point and the others lose one.
    """
    base, sign = (TOP_SCORE + _ROUNDING, -1.0) if scoring.most_allocated else (_ROUNDING, 1.0)
    points = [
        0
        if verdict.reason
        else int(
            base
            + sign
            * (
                node_info.base_score
                - (verdict.cost.points.get(node_info.scale) or _points_taken(verdict.cost, node_info.scale))
            )
        )
        for node_info, verdict in zip(node_infos, verdicts, strict=True)
    ]
    if points and not 0 <= min(points) <= max(points) <= TOP_SCORE:  # A pod has landed since the verdicts were made.
        points = [min(max(score, 0), TOP_SCORE) for score in points]
    if len({verdict.cost.healthy for verdict in set(verdicts) if not verdict.reason}) < 2:
        return points
    return [
        min(score + 1, TOP_SCORE) if verdict.cost.healthy and not verdict.reason else max(score - 1, 0)
        for score, verdict in zip(points, verdicts, strict=True)
    ]


def _points_taken(cost: PodCost, scale: Scale) -> float:
    points_taken = sum([cost.total.get(resource, 0) * points for resource, points in scale.points])
    if len(cost.points) < _MAX_SIZES:
        cost.points[scale] = points_taken
    return points_taken
