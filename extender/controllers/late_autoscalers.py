"""Tells an HPA or a VPA that came after its pods were mirrored. The webhook runs this."""

import time
from contextlib import aclosing, suppress
from functools import partial

from extender.cache.pod_autoscalers import Key, PodAutoscalers
from extender.controllers.loop import ControllerLoop
from extender.kube import api as calls
from extender.kube import listing, scales
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from extender.telemetry import events
from policy.admission import autoscalers, mirroring
from policy.admission.autoscalers import PodAutoscaler
from policy.model import fields, kinds, label_selectors
from policy.model.fields import Json, Malformed
from policy.model.pod_resources import MARK

SETTLED_SECONDS = 4
"""By then, each pod that was being admitted when an autoscaler appeared has been stored."""
RECHECK_SECONDS = 600
"""An Event expires, and a missing target may come to exist."""
REASON = "PodsMirrored"


async def run(api: Api, cache: PodAutoscalers, readiness: Readiness, reports: bool) -> None:
    check = partial(_check, api, cache, reports)
    await ControllerLoop("could not check an autoscaler's pods", cache.unchecked, readiness, check).run()


async def _check(api: Api, cache: PodAutoscalers, reports: bool, key: Key) -> None:
    """Reads the target's selector, and records an Event if any of its pods is mirrored already.

    We neither evict those pods nor edit the autoscaler: either could cost more than the wrong reading does.
    """
    if not (known := cache.get(key)):
        return
    settled = time.monotonic() - known.since >= SETTLED_SECONDS
    selector, known.selector = await scales.selector_of(api, known.autoscaler), None
    with suppress(Malformed):  # An operator writes it, and may write anything.
        known.selector = label_selectors.parse(selector)
    misled = reports and known.selector and await _has_misleading_pods(api, known.autoscaler, selector)
    if misled:
        await _report(api, known.autoscaler)
    if not settled or misled or not known.selector:
        cache.unchecked.add_after(key, RECHECK_SECONDS if settled else SETTLED_SECONDS)


async def _has_misleading_pods(api: Api, autoscaler: PodAutoscaler, selector: str) -> bool:
    where = calls.path(kinds.POD, autoscaler.namespace)
    async with aclosing(listing.pages(api, where, {"labelSelector": selector})) as pages:
        async for page in pages:
            if any(_misleads(raw, autoscaler) for raw in fields.sections(page, "items")):
                return True
    return False


async def _report(api: Api, autoscaler: PodAutoscaler) -> None:
    """The Event has a fixed name, so that other replicas and a restart do not repeat it."""
    kind = autoscalers.KINDS[autoscaler.kind]
    subject = {"apiVersion": f"{kind.group}/{kind.version}", "kind": kind.name, "uid": autoscaler.uid}
    subject |= {"namespace": autoscaler.namespace, "name": autoscaler.name}
    where, event = events.build(subject, REASON, autoscaler.advice, warning=True)
    try:
        await api.post(where, event | {"metadata": {"name": f"dra-extender-{autoscaler.uid}"}})
    except ApiError as error:
        if error.status != 409:
            raise


def _misleads(raw: Json, autoscaler: PodAutoscaler) -> bool:
    with suppress(Malformed):
        if MARK in fields.section(fields.section(raw, "metadata"), "annotations"):
            return mirroring.misleads(kinds.POD.parse(raw), autoscaler)
    return False
