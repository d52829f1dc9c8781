"""Applies changes to the policy file, the Kubernetes version and the TLS files while we run."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import structlog

from extender import faults
from extender.cache.cluster import Cluster
from extender.kube.discovery import Discovery
from extender.kube.readiness import Readiness
from extender.pacing import Pacer
from extender.telemetry.metrics import ProcessMetrics
from policy.config.settings import Policy
from policy.model.fields import Malformed

POLL_SECONDS = 1
_BUSY_SECONDS = 0.1

log = structlog.get_logger()


async def follow_policy(
    path: Path, load: Callable[[], Policy], cluster: Cluster, readiness: Readiness, metrics: ProcessMetrics
) -> None:
    async for _ in _changes([path]):
        try:
            policy = load()
        except Exception as error:
            metrics.policy_valid.set(0)
            bug = not isinstance(error, Malformed)
            log.error("the policy file is bad, so the last good one still applies", cause=str(error), exc_info=bug)
            continue
        metrics.policy_valid.set(1)
        if policy != cluster.policy:
            await _recount(cluster, readiness, policy=policy)
            log.info("policy reloaded")


async def follow_version(discovery: Discovery, cluster: Cluster, readiness: Readiness) -> None:
    """Versions differ in what a resized pod costs, and in which devices a claim will get."""
    while True:
        minor = cluster.minor
        with faults.logged("could not read the Kubernetes version"):
            minor = (await discovery.refreshed()).minor
        if minor != cluster.minor:
            await _recount(cluster, readiness, minor=minor)
            log.info("recounted for a new Kubernetes version", kubernetes=f"1.{minor}")


async def _recount(cluster: Cluster, readiness: Readiness, policy: Policy | None = None, minor: int = 0) -> None:
    while readiness.reloading:
        await asyncio.sleep(_BUSY_SECONDS)
    readiness.reloading = True
    cluster.minor, pacer = minor or cluster.minor, Pacer()
    for _ in cluster.adopt(policy or cluster.policy):
        await pacer.yield_if_due()
    readiness.reloading = False


async def follow_certificates(paths: Sequence[Path], reload: Callable[[], None]) -> None:
    async for _ in _changes(paths):
        try:
            reload()
        except Exception as error:
            log.error("the TLS files are bad, so the last good ones still apply", cause=str(error))


async def _changes(paths: Sequence[Path]) -> AsyncIterator[None]:
    """Polls, as Kubernetes updates a mounted file by swapping a link to its directory.

    A change counts once it has held still, because half a policy file can be a valid one.
    """
    applied, previous = None, _fingerprint(paths)
    while True:
        await asyncio.sleep(POLL_SECONDS)
        current = _fingerprint(paths)
        if current == previous != applied:
            applied = current
            yield
        previous = current


def _fingerprint(paths: Sequence[Path]) -> list[tuple[int, int, int]]:
    try:
        return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, paths)]
    except OSError:
        return []
