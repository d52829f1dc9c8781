"""Puts our annotation on bound pods that lack it, so that they stay counted if a device leaves its slice."""

import asyncio
from functools import partial

import structlog

from extender.cache.cluster import Cluster
from extender.controllers.loop import ControllerLoop
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from policy.model import claim_statuses

_PAUSE_SECONDS = 0.05
"""Keeps a first start on a large cluster from flooding the API server."""

log = structlog.get_logger()


async def run(api: Api, cluster: Cluster, readiness: Readiness) -> None:
    await ControllerLoop(
        "could not annotate a pod", cluster.unrecorded, readiness, partial(_annotate, api, cluster)
    ).run()


async def _annotate(api: Api, cluster: Cluster, uid: str) -> None:
    pod = cluster.pods.items.get(uid)
    if not pod or pod.finished or pod.annotation is not None or not (charged := cluster.entries_of(pod)):
        return
    try:
        await kube_pods.annotate(api, pod, claim_statuses.render_annotation(charged))
    except ApiError as error:
        if not error.definite or error.status in (0, 429):
            raise
        log.warning("could not annotate a pod", pod=str(pod), cause=str(error))
    finally:
        await asyncio.sleep(_PAUSE_SECONDS)
