"""Makes us ready, once for each term, when every bind of our predecessor is in the ledger, and says so."""

import asyncio
import time
from collections.abc import Callable

import structlog

from extender.kube import lease
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from policy.model import kinds

_POLL_SECONDS = 0.1
_RENEW_SECONDS = 2
_HANDOVER_SECONDS = 0.5
"""Allows for a Binding that the old leader sent just before it heard of the change."""

log = structlog.get_logger()


async def watch_pods(readiness: Readiness, started: float) -> None:
    """Pods are listed last, so that each is charged once, and late enough for one list to do."""
    (pods,) = (informer for informer in readiness.informers if informer.kind is kinds.POD)
    for informer in readiness.informers:
        if informer is not pods:
            await informer.catch_up(0)
    if not readiness.lease_follower:
        await _sleep_until(started + kube_pods.BINDING_SECONDS)
    await pods.run()


async def _sleep_until(moment: float) -> None:
    while (remaining := moment - time.monotonic()) > 0:  # The loop's timers may fire a little early.
        await asyncio.sleep(remaining)


async def lead(
    readiness: Readiness, started: float, take_over: Callable[[], None], stand_by: Callable[[], None] = lambda: None
) -> None:
    """A predecessor's last Binding can land until its server timeout has passed, so we catch up after that."""
    while True:
        while (term := readiness.term) is None:
            await asyncio.sleep(_POLL_SECONDS)
        began = time.monotonic() + _HANDOVER_SECONDS if readiness.lease_follower else started
        catching_up = asyncio.create_task(_catch_up(readiness, began + kube_pods.BINDING_SECONDS))
        try:
            while readiness.term == term:
                if catching_up.done() and readiness.caught_up != term and not readiness.reloading:
                    catching_up.result()
                    take_over()
                    readiness.caught_up = term
                    log.info("ready")
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            catching_up.cancel()  # What it finds out says nothing about a later term.
        stand_by()
        log.info("no longer leading")


async def renew_while_ready(api: Api, readiness: Readiness, namespace: str, name: str, identity: str) -> None:
    """Renews the Lease by which the webhook knows that our scheduler and its extender both live.

    A new leader starts while it is still catching up, so that a failover sends no pod elsewhere.
    """
    while True:
        if readiness.term is None or readiness.cache_problem():
            await asyncio.sleep(_POLL_SECONDS)
            continue
        try:
            await lease.renew(api, namespace, name, identity)
        except ApiError as error:
            log.warning("could not renew the Lease", lease=f"{namespace}/{name}", cause=str(error))
        await asyncio.sleep(_RENEW_SECONDS)


async def _catch_up(readiness: Readiness, since: float) -> None:
    await _sleep_until(since)
    # Without a Lease we have only just started, so each first list is newer than the old process's reads.
    binds = (kinds.SLICE, kinds.CLAIM, kinds.POD) if readiness.lease_follower else (kinds.POD,)
    await asyncio.gather(
        *(informer.catch_up(since if informer.kind in binds else 0) for informer in readiness.informers)
    )
