"""Puts our annotation on bound pods that lack it, so that they stay counted if a device leaves its slice."""

import asyncio

import structlog

from extender.cache.cluster import Cluster
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from policy.model import claim_statuses

_PAUSE_SECONDS = 0.05
"""Keeps a first start on a large cluster from flooding the API server."""
_RETRY_SECONDS = 2

log = structlog.get_logger()


async def run(api: Api, cluster: Cluster, readiness: Readiness) -> None:
    while True:
        await cluster.unrecorded.wait()
        for uid in cluster.unrecorded.take():
            await readiness.wait_until_ready()
            pod = cluster.pods.items.get(uid)
            if not pod or pod.finished or pod.annotation is not None or not (charged := cluster.entries_of(pod)):
                continue
            try:
                await kube_pods.annotate(api, pod, claim_statuses.render_annotation(charged))
            except ApiError as error:
                log.warning("could not annotate a pod", pod=str(pod), cause=str(error))
                if not error.definite or error.status in (0, 429):
                    cluster.unrecorded.add(uid)
                    await asyncio.sleep(max(_RETRY_SECONDS, error.retry_after))
            await asyncio.sleep(_PAUSE_SECONDS)
