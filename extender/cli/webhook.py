"""`webhook`: its options, and the parts that it runs."""

import asyncio
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import prometheus_client
import structlog
import uvloop

from extender.cache import selector_worker
from extender.cache.cluster import Cluster
from extender.cli import files, options, running
from extender.cli.options import Address
from extender.cli.running import Job
from extender.controllers import late_autoscalers, reloading
from extender.kube import api as calls
from extender.kube import discovery, permissions
from extender.kube.api import Api
from extender.kube.discovery import Permission, Server
from extender.kube.errors import ApiError
from extender.kube.informer import Informer
from extender.kube.readiness import Readiness
from extender.telemetry import logs, probes
from extender.telemetry.metrics import WebhookMetrics
from extender.tls import RotatingContext, TlsFiles
from extender.webhook import app, rotation
from extender.webhook.cache import FETCHED, AdmissionCache
from extender.webhook.mutate import Mutator, Options
from extender.webhook.scheduler_lease import SchedulerLease
from policy.admission.autoscalers import VPA
from policy.admission.routing import Routing
from policy.config.settings import Policy
from policy.model import features, fields
from policy.model.kinds import Kind

log = structlog.get_logger()


class Settings(NamedTuple):
    """The options of `webhook`."""

    kubeconfig: str | None
    policy_file: str | None
    listen: Address
    metrics_listen: Address
    options: Options
    certificates: RotatingContext | None
    tls_secret: str | None
    configuration: str | None
    context: str | None = None
    scheduler_leases: tuple[tuple[str, str], ...] = ()


@click.command("webhook")
@options.kubeconfig
@options.context
@options.policy
@click.option("--listen", default=":9443", show_default=True, callback=options.address, help="/mutate and probes.")
@options.metrics_listen
@click.option("--tls-cert", type=options.FILE, help="The certificate to serve. It is reloaded when it changes.")
@click.option("--tls-key", type=options.FILE, help="Its key.")
@click.option(
    "--tls-secret", metavar="NAME", help="Instead, make and rotate a certificate in this Secret of our namespace."
)
@click.option(
    "--configuration", metavar="NAME", help="The MutatingWebhookConfiguration that is to trust that certificate."
)
@click.option(
    "--scheduler-name", metavar="NAME", default="", help="Send the default scheduler's pods with claims to this one."
)
@click.option("--route-all", is_flag=True, help="Send its pods without claims too.")
@click.option(
    "--scheduler-lease",
    "scheduler_leases",
    metavar="NS/NAME",
    type=options.lease,
    multiple=True,
    help="Route only while this Lease is renewed. Of several, the first that exists decides.",
)
@click.option(
    "--pool-taint", metavar="KEY", default="", help="Make that scheduler's pods tolerate this NoSchedule taint."
)
@click.option("--node-allocatable-gate", "gate", is_flag=True, help="The scheduler has DRANodeAllocatableResources on.")
@click.option("--observe", is_flag=True, help="Change no pod, and warn of what would be changed.")
@options.log_level
def command(tls_cert: Path | None, tls_key: Path | None, log_level: str, **given: Any) -> None:
    """Mirror new pods' claims into their pod-level requests, and route them to our scheduler."""
    if bool(tls_cert) != bool(tls_key):
        raise click.UsageError("--tls-cert and --tls-key go together")
    if bool(given["tls_secret"]) != bool(given["configuration"]) or (tls_cert and given["tls_secret"]):
        raise click.UsageError("--tls-secret and --configuration go together, in place of --tls-cert and --tls-key")
    routing = Routing(given.pop("scheduler_name"), given.pop("route_all"), given.pop("pool_taint"))
    if (routing.everything or routing.pool_taint or given["scheduler_leases"]) and not routing.scheduler:
        raise click.UsageError("--route-all and --pool-taint need --scheduler-name, as does --scheduler-lease")
    options.check_name("--scheduler-name", routing.scheduler)
    options.check_name("--pool-taint", routing.pool_taint, qualified=True)
    policy = files.read_policy(given["policy_file"])
    certificates = running.load_certificates(TlsFiles(tls_cert, tls_key)) if tls_cert and tls_key else None
    chosen = Options(routing, given.pop("gate"), given.pop("observe"))
    logs.configure(log_level)
    uvloop.run(run(Settings(options=chosen, certificates=certificates, **given), policy))


async def run(settings: Settings, policy: Policy) -> None:
    selector_worker.shared().start()
    running.freeze_survivors_of_slow_collections()
    async with calls.connect(settings.kubeconfig, settings.context) as api, AsyncExitStack() as stack:
        api.waits_when_throttled = False
        cache = AdmissionCache(api, Cluster(policy))
        readiness = Readiness(caught_up=0)  # Every replica works, and none has earlier binds to wait for.
        metrics = WebhookMetrics(lambda: not readiness.cache_problem())

        keeper: rotation.CertificateKeeper | None = None

        def unreadiness() -> str:
            return readiness.cache_problem() or (keeper.unreadiness() if keeper else "")

        async def scrape() -> bytes:
            return prometheus_client.generate_latest(metrics.registry)

        await running.listen(stack, probes.monitoring_app(unreadiness, scrape), settings.metrics_listen)
        latest = discovery.Discovery(api)
        server = await latest.first()
        await _check_permissions(api, settings, cache, server)
        jobs: list[Job] = []
        certificates = settings.certificates
        if settings.tls_secret and settings.configuration:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            keeper = rotation.CertificateKeeper(
                api, api.namespace, settings.tls_secret, settings.configuration, directory
            )
            certificates = await keeper.first()
            metrics.certificate_kept.set_function(keeper.is_kept)
            jobs.append(keeper.run())
        elif certificates:
            jobs.append(reloading.follow_certificates(certificates.files.paths, certificates.reload))
        else:
            log.warning("serving without TLS, which the API server will not call directly")
        await asyncio.to_thread(selector_worker.shared().wait_until_started)
        lease = SchedulerLease(api, settings.scheduler_leases)
        metrics.scheduler_live.set_function(lambda: lease.is_live)
        if lease.names:
            await lease.read()
            jobs.append(lease.run())
        mutator = Mutator(
            cache,
            readiness,
            metrics,
            settings.options,
            lambda: lease.is_live,
            lambda: features.of(latest.server.minor).defaults_pod_limits,
        )
        mutating = probes.add_to(app.mutating_app(mutator), unreadiness)
        await running.listen(stack, mutating, settings.listen, certificates.listening if certificates else None)

        served = _Served(api, latest)
        await discovery.patiently(served.ask)
        readiness.informers = [
            Informer(api, kind, sink, partial(served.path, kind)) for kind, sink in cache.sinks.items()
        ]
        jobs += [api.keep_fresh(), served.follow(), *(informer.run() for informer in readiness.informers)]
        jobs.append(late_autoscalers.run(api, cache.autoscalers, readiness, reports=not settings.options.observe))
        if settings.policy_file:
            load = partial(files.read_policy, settings.policy_file)
            jobs.append(reloading.follow_policy(Path(settings.policy_file), load, cache.cluster, readiness, metrics))
        log.info("starting", kubernetes=f"1.{server.minor}", observe=settings.options.observe)
        async with running.until_stopped(jobs):
            log.info("stopping")


@dataclass
class _Served:
    """Where the API server serves each kind. A VPA's definition may come and go while we run."""

    api: Api
    latest: discovery.Discovery
    has_vpa: bool = False

    def path(self, kind: Kind) -> str | None:
        return self.latest.path(kind) if self.has_vpa or kind is not VPA else None

    async def ask(self) -> None:
        groups = {group.get("name") for group in fields.sections(await self.api.get("/apis"), "groups")}
        found = await self.api.find(f"/apis/{VPA.group}/{VPA.version}") if VPA.group in groups else None
        self.has_vpa = any(resource.get("name") == VPA.plural for resource in fields.sections(found or {}, "resources"))

    async def follow(self) -> None:
        while True:
            await self.latest.refreshed()
            with suppress(ApiError):
                await self.ask()


async def _check_permissions(api: Api, settings: Settings, cache: AdmissionCache, server: Server) -> None:
    needed = permissions.to_watch(cache.sinks, server, None)
    needed += [Permission("get", kind.group, kind.plural) for kind in FETCHED]
    if not settings.options.observe:
        needed += [Permission("list", "", "pods"), Permission("create", "", "events")]
    if settings.tls_secret and settings.configuration:
        for verb in ("get", "patch"):
            needed.append(Permission(verb, "", rotation.SECRET.plural, api.namespace, settings.tls_secret))
            needed.append(
                Permission(
                    verb, rotation.CONFIGURATION.group, rotation.CONFIGURATION.plural, "", settings.configuration
                )
            )
    await running.require(api, needed)
