"""`doctor`: checks an install from end to end."""

import asyncio
from collections.abc import Callable
from typing import Any

import click

from extender.analysis.snapshot import Wanted
from extender.cache.cluster import Cluster
from extender.cli import options, output
from extender.cli.snapshot import Source
from extender.doctor import facts, gang_checks, install_checks, ledger_checks, neighbour_checks
from extender.doctor.facts import Facts
from extender.doctor.finding import Finding
from extender.kube import api as calls
from policy.model import kinds
from policy.model.fields import Json

CHECKS: dict[str, Callable[[Facts, Cluster], Finding]] = {
    "versions": install_checks.versions,
    "gates": install_checks.gates,
    "leader": install_checks.leader,
    "calls": install_checks.calls,
    "webhook": install_checks.webhook,
    "routing": install_checks.routing,
    "policy": install_checks.policy,
    "drivers": ledger_checks.drivers,
    "pools": ledger_checks.pools,
    "nodes": ledger_checks.nodes,
    "hidden-claims": ledger_checks.hidden_claims,
    "devices": ledger_checks.devices,
    "health-sources": ledger_checks.health_sources,
    "autoscalers": neighbour_checks.autoscalers,
    "kueue": neighbour_checks.kueue,
    "gangs": lambda found, cluster: gang_checks.check(found.gang_kinds, cluster),
    "known-bugs": ledger_checks.known_bugs,
}


@click.command("doctor")
@click.argument("names", metavar="[CHECK]...", nargs=-1, type=click.Choice(list(CHECKS)))
@options.kubeconfig
@options.context
@options.policy
@options.only_home
@options.output
def command(names: tuple[str, ...], form: str, **where: Any) -> None:
    """Check an install, and give the fix for each finding. It changes nothing.

    Exits 1 if a check fails.
    """
    source = Source(**where)
    reading = source.read(Wanted([kinds.TAINT_RULE], any_policy=True))
    checks = run(asyncio.run(_gather(source, reading.cluster)), reading.cluster, names)
    output.print_report({"checks": checks, "policy": reading.policy}, form, _print)
    raise SystemExit(1 if any(check["status"] == "fail" for check in checks) else 0)


def run(found: Facts, cluster: Cluster, names: tuple[str, ...] = ()) -> list[Json]:
    return [{"name": name, **CHECKS[name](found, cluster)._asdict()} for name in names or CHECKS]


async def _gather(source: Source, cluster: Cluster) -> Facts:
    mirrored = {pod.namespace for pod in cluster.pods.items.values() if pod.resources.mirrored}
    async with calls.connect(source.kubeconfig, source.context) as api:
        return await facts.gather(api, source.namespace, mirrored)


def _print(report: Json, wide: bool) -> None:
    rows = [
        (c["name"], c["status"], [c["message"], *([f"Fix: {c['fix']}"] if c["fix"] else [])]) for c in report["checks"]
    ]
    output.print_table(("CHECK", "STATUS", "FINDING"), rows)
    output.note()
