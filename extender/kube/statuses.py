"""Writes `status.nodeAllocatableResourceClaimStatuses` in whichever shape the server keeps."""

import time
from collections.abc import Callable, Sequence

import structlog

from extender.kube import pods
from extender.kube.api import Api
from extender.kube.errors import ApiError
from policy.model import claim_statuses, features, fields
from policy.model.claim_statuses import ClaimStatus
from policy.model.fields import Json
from policy.model.pods import EXTENDED, Pod

UNKNOWN, NONE, V136, V137 = SHAPES = ("unknown", "none", "1.36", "1.37")
RECHECK_SECONDS = 300
"""How long we believe that the server keeps neither shape. The other answers are checked by every write."""

log = structlog.get_logger()


class StatusWriter:
    """Writes a pod's claim statuses, and learns from each answer which shape the server keeps.

    A server silently drops a shape that it does not know, and both with the gate off.
    """

    def __init__(
        self,
        api: Api,
        clock: Callable[[], float] = time.monotonic,
        minor: Callable[[], int] = lambda: features.LATEST_MINOR,
    ) -> None:
        self.shape = UNKNOWN
        self._api, self._clock, self._minor = api, clock, minor
        self._learned = 0.0

    def is_due(self, pod: Pod, wanted: Sequence[ClaimStatus]) -> bool:
        """Whether `write` has anything to record, or stale entries to replace."""
        if self.shape == NONE and (pod.recorded or self._clock() - self._learned > RECHECK_SECONDS):
            self.shape = UNKNOWN
        return bool(pod.recorded or (self.shape != NONE and self._to_record(pod, wanted)))

    def is_written(self, pod: Pod, wanted: Sequence[ClaimStatus]) -> bool:
        """As when the scheduler's own gate is on."""
        wanted, recorded = (
            self._to_record(pod, wanted),
            _acceptable(pod, sorted(pod.recorded, key=lambda e: e.claim)),
        )
        return recorded == wanted or claim_statuses.render(recorded) == claim_statuses.render(
            claim_statuses.parse_entries({claim_statuses.FIELD: claim_statuses.render_136(wanted)})
        )

    async def write(self, pod: Pod, wanted: Sequence[ClaimStatus]) -> None:
        wanted = _acceptable(pod, wanted)
        old, new = claim_statuses.render_136(_unshareable(wanted)), claim_statuses.render(wanted)
        resources = {entry["resourceClaimName"]: {"resources": entry["resources"]} for entry in old}
        both = [entry | resources.get(entry["resourceClaimName"], {}) for entry in new]
        # Both at once learns the shape in one call, unless 1.36 refuses an entry that only 1.37 allows.
        attempts = [*{V136: [old], V137: [new]}.get(self.shape, []), both, old]
        for index, attempt in enumerate(attempts, 1):
            try:
                kept = await self._patch(pod, attempt)
            except ApiError as error:
                if error.status != 422 or index == len(attempts):
                    raise
                continue
            if not attempt:
                return
            shape = _shape_of(kept)
            if shape != NONE or not kept or index == len(attempts):
                if shape == NONE != self.shape and not features.of(self._minor()).is_supported:
                    log.warning(
                        "this server is newer than we are, and keeps no claim statuses: it may have renamed the field",
                        field=claim_statuses.FIELD,
                    )
                self.shape, self._learned = shape, self._clock()
                return

    async def clear(self, pod: Pod) -> None:
        await self._patch(pod, [])  # Newer servers take null to mean "keep".

    def _to_record(self, pod: Pod, wanted: Sequence[ClaimStatus]) -> list[ClaimStatus]:
        return _acceptable(pod, _unshareable(wanted) if self.shape == V136 else wanted)

    async def _patch(self, pod: Pod, rendered: list[Json]) -> list[Json]:
        patch = {"metadata": {"uid": pod.uid}, "status": {claim_statuses.FIELD: rendered}}
        answer = await self._api.patch(pods.path(pod, "status"), patch)
        return fields.sections(fields.section(answer, "status"), claim_statuses.FIELD)


def _acceptable(pod: Pod, wanted: Sequence[ClaimStatus]) -> list[ClaimStatus]:
    """The server refuses an entry for the extended-resource claim."""
    named = {ref.name for ref in pod.claims if ref.alias != EXTENDED}
    return [entry for entry in wanted if entry.claim in named]


def _unshareable(wanted: Sequence[ClaimStatus]) -> list[ClaimStatus]:
    """1.36 lets no second pod use a claim that has an entry, so one that costs only overhead must get none."""
    return [entry for entry in wanted if entry.mapping]


def _shape_of(kept: list[Json]) -> str:
    if any(entry.get("mapping") or entry.get("overhead") for entry in kept):
        return V137
    return V136 if any(entry.get("resources") for entry in kept) else NONE
