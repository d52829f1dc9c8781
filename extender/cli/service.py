"""Puts the running extender together."""

import asyncio
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from extender.cache import selector_worker
from extender.cache.cluster import Cluster
from extender.cli import files, output, running
from extender.cli.options import Address
from extender.cli.running import Job
from extender.controllers import backfill, gang_owners, leadership, quarantine, reloading
from extender.controllers.broken_devices import BrokenDeviceController
from extender.controllers.executor import Executor
from extender.controllers.gauges import GaugeCollector
from extender.controllers.pending import PendingController
from extender.controllers.quarantine import Quarantiner
from extender.controllers.reporting import Reporter
from extender.kube import api as calls
from extender.kube import permissions
from extender.kube.api import Api
from extender.kube.discovery import Discovery
from extender.kube.informer import Informer
from extender.kube.lease import LEASE, LeaseFollower
from extender.kube.readiness import Readiness
from extender.queue.pending import PendingWorkloads
from extender.telemetry.events import Events
from extender.telemetry.metrics import Metrics
from extender.tls import RotatingContext
from extender.verbs import app
from extender.verbs.bind import DEFAULT_TIMEOUT_SECONDS, Binder
from extender.verbs.context import Context
from policy.config.settings import Policy
from policy.model import kinds

WATCHED = [kind for kind in kinds.BY_NAME.values() if kind not in (kinds.TEMPLATE, *kinds.OPTIONAL)]
_FLUSH_SECONDS = 2

log = structlog.get_logger()


class Settings(NamedTuple):
    """The options of `serve`."""

    kubeconfig: str | None
    policy_file: str | None
    listen: Address
    metrics_listen: Address
    namespace: str | None
    observe: bool
    lease: tuple[str, str] | None
    identity: str
    certificates: RotatingContext | None
    context: str | None = None
    ready_lease: tuple[str, str] | None = None
    schedulers: tuple[str, ...] = ("dra-extender",)
    scheduler_timeout: float = DEFAULT_TIMEOUT_SECONDS


async def run(settings: Settings, policy: Policy, started: float) -> None:
    """Until SIGTERM or SIGINT, and then until the binds in flight have finished."""
    selector_worker.shared().start()
    running.freeze_survivors_of_slow_collections()
    async with calls.connect(settings.kubeconfig, settings.context) as api, AsyncExitStack() as stack:
        api.waits_when_throttled = False
        service = Service(api, settings, policy)
        tls = settings.certificates.listening if settings.certificates else None
        await running.listen(
            stack, app.monitoring_app(service.context, service.gauge_collector.scrape), settings.metrics_listen
        )
        verbs = await running.listen(
            stack, app.verbs_app(service.context, service.binder, settings.observe), settings.listen, tls
        )
        await service.check()
        await asyncio.to_thread(selector_worker.shared().wait_until_started)

        async with running.until_stopped(service.jobs(started)):
            log.info("stopping")
            service.binder.barriers.fail_all("dra-extender is stopping")
            await verbs.cleanup()
            await service.binder.drain()
            with suppress(TimeoutError):
                await asyncio.wait_for(service.context.events.flush(), _FLUSH_SECONDS)


class Service:
    """The parts of a running extender, wired together."""

    def __init__(self, api: Api, settings: Settings, policy: Policy) -> None:
        self.api, self.settings = api, settings
        self.namespace = settings.namespace or api.namespace
        self.cluster = Cluster(policy, [self.namespace])
        self.pending = PendingWorkloads(self.cluster)
        self.pending.foreign.own_schedulers.update(settings.schedulers)
        self.discovery = Discovery(api)
        self.readiness = Readiness(
            lease_follower=LeaseFollower(settings.lease[1], settings.identity) if settings.lease else None
        )
        self.metrics, events = Metrics(), Events(api.post)
        self.quarantiner = Quarantiner(
            api, self.cluster, self.readiness, events, self.namespace, self.discovery, settings.observe
        )
        self.executor = Executor(api, self.cluster, self.readiness, events, self.metrics)
        self.broken_devices = BrokenDeviceController(
            self.executor, self.quarantiner.histories, self.pending.holds, self.readiness
        )
        self.context = Context(api, self.pending, self.readiness, self.metrics, events, self.quarantiner.withhold)
        self.binder = Binder(self.context, settings.scheduler_timeout)
        self.gauge_collector = GaugeCollector(
            self.pending, self.readiness, self.metrics, self.binder.statuses, settings.observe, self.broken_devices
        )
        self.cluster.pod_bound.add(self.gauge_collector.note_binding)
        self.pending.reported.add(Reporter(self.pending, events, self.metrics))
        self._watched = list(WATCHED)
        self._stand_by()

    async def check(self) -> None:
        """Fails, naming the cause, if we could not do our job on this cluster."""
        server, policy = await self.discovery.first(), self.cluster.policy
        self.cluster.minor = server.minor
        if policy.quarantine_method == "TaintRule" and not server.taint_rules:
            raise output.Failure("health.method is TaintRule, but this API server does not serve DeviceTaintRules")
        needed = permissions.to_watch(WATCHED, server, self.settings.lease)
        if self.settings.ready_lease:
            needed += permissions.to_renew(*self.settings.ready_lease)
        if not self.settings.observe:
            taints = quarantine.uses_taint_rules(policy.quarantine_method, server)
            needed += permissions.to_enforce(
                server,
                self.namespace,
                policy.preempts or policy.eviction.enabled or policy.consolidation.enabled,
                taints,
            )
        if policy.eviction.enabled:
            needed += permissions.to_watch([kinds.NAMESPACE], server, None)
        await running.require(self.api, needed)
        wanted = permissions.to_watch(kinds.OPTIONAL, server, None)
        denied = {permission.resource for permission in await running.denied(self.api, wanted)}
        self._watched += [kind for kind in kinds.OPTIONAL if kind.plural not in denied]
        if denied:
            log.warning("we may not watch these, so we wake and preempt without regard to them", kinds=sorted(denied))
        log.info(
            "starting",
            kubernetes=f"1.{server.minor}",
            namespace=self.namespace,
            observe=self.settings.observe,
        )

    def jobs(self, started: float) -> list[Job]:
        api, settings, readiness = self.api, self.settings, self.readiness
        readiness.informers = self._informers()
        jobs: list[Job] = [
            *(informer.run() for informer in readiness.informers if informer.kind is not kinds.POD),
            leadership.watch_pods(readiness, started),
            leadership.lead(readiness, started, self._take_over, self._stand_by),
            api.keep_fresh(),
            gang_owners.watch(api, self.cluster.gangs, lambda kind: self.metrics.skipped.labels(kind).inc()),
            reloading.follow_version(self.discovery, self.cluster, readiness),
            self.binder.sweep(),
            self.quarantiner.run(),
            self.broken_devices.run(),
        ]
        if settings.ready_lease:
            jobs.append(leadership.renew_while_ready(api, readiness, *settings.ready_lease, settings.identity))
        if settings.policy_file:
            load = partial(files.read_policy, settings.policy_file)
            jobs.append(
                reloading.follow_policy(Path(settings.policy_file), load, self.cluster, readiness, self.metrics)
            )
        if settings.certificates:
            jobs.append(reloading.follow_certificates(settings.certificates.files.paths, settings.certificates.reload))
        if not settings.observe:
            events = self.context.events
            waiting = PendingController(self.pending, self.context.guard, self.executor).loop()
            jobs += [events.run(), waiting.run(), backfill.run(api, self.cluster, readiness)]
        return jobs

    def _informers(self) -> list[Informer]:
        informers = [
            Informer(
                self.api,
                kind,
                self.cluster.stores[kind.name],
                partial(self.discovery.path, kind),
                on_unreadable=self.metrics.skipped.labels(kind.name).inc,
            )
            for kind in self._watched
        ]
        if self.settings.lease and self.readiness.lease_follower:
            namespace, name = self.settings.lease
            only: calls.Query = {"fieldSelector": f"metadata.name={name}"}
            informers.append(
                Informer(self.api, LEASE, self.readiness.lease_follower, partial(calls.path, LEASE, namespace), only)
            )
        return informers

    def _take_over(self) -> None:
        self.cluster.ledger.recompute()  # Or the first filter would, for every node.
        if not self.settings.observe:
            self.context.intake.resume()
        self.quarantiner.take_over()

    def _stand_by(self) -> None:
        """No controller runs until we take over, so nothing may pile up for one."""
        self.pending.stand_by()
        self.cluster.health.dirty_pools.paused = True
