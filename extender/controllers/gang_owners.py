"""Reads the kinds that declare gangs, where they are served and we may."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog

from extender.cache.gangs import Gangs
from extender.kube import api as calls
from extender.kube import discovery, listing
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.informer import MAX_BACKOFF_SECONDS, Informer
from policy.model import gang_owners
from policy.model.fields import Malformed
from policy.model.kinds import Kind

ASK_AGAIN_SECONDS = 60
"""For a kind that we cannot read. A new pod that names it has us ask at once."""
_PAUSE_SECONDS = 0.5
_NOT_SERVED = 404
_REFUSALS = (403, _NOT_SERVED)

log = structlog.get_logger()


async def read(api: Api, gangs: Gangs, namespace: str) -> None:
    """Once, for a command. A user who may not list a kind across the cluster may yet in their namespace."""

    async def one(kind: Kind) -> None:
        with suppress(ApiError):
            if served := await discovery.served_gang_owner(api, kind):
                try:
                    await listing.replace(api, served, calls.path(served), gangs.stores[kind.name])
                except ApiError as error:
                    if error.status in _REFUSALS:
                        await listing.replace(api, served, calls.path(served, namespace), gangs.stores[kind.name])
                        return
                gangs.mark_readable(kind.name)

    await asyncio.gather(*map(one, gang_owners.KINDS.values()))


async def watch(api: Api, gangs: Gangs, on_unreadable: Callable[[str], None]) -> None:
    """Readiness does not depend on these kinds: while one fails, only the new pods that name it wait."""
    wanted = {name: asyncio.Event() for name in gang_owners.KINDS}
    gangs.kind_wanted.add(lambda name: wanted[name].set())
    await asyncio.gather(
        *(
            _watch(api, gangs, kind, wanted[name], partial(on_unreadable, name))
            for name, kind in gang_owners.KINDS.items()
        )
    )


async def _watch(api: Api, gangs: Gangs, kind: Kind, wanted: asyncio.Event, on_unreadable: Callable[[], None]) -> None:
    gangs.mark_readable(kind.name)
    last_status = _NOT_SERVED
    while True:
        wanted.clear()
        waiting, status = gangs.asking_for(kind.name), _NOT_SERVED
        try:
            if served := await discovery.served_gang_owner(api, kind):
                await api.get(calls.path(served), {"limit": 1})
                gangs.mark_readable(kind.name)
                informer = Informer(
                    api, served, gangs.stores[kind.name], partial(calls.path, served), {}, on_unreadable
                )
                await informer.run(until=_REFUSALS)
        except (ApiError, Malformed) as error:
            status = getattr(error, "status", 0)
            if status not in (last_status, _NOT_SERVED):
                log.warning("cannot read a kind that declares gangs", kind=kind.name, cause=str(error))
        last_status = status
        if status in _REFUSALS:
            gangs.mark_unreadable(kind.name, waiting)
        await asyncio.sleep(_PAUSE_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(wanted.wait(), ASK_AGAIN_SECONDS if status in _REFUSALS else MAX_BACKOFF_SECONDS)
