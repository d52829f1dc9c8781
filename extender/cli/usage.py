"""`usage`: what each namespace's pods request and claim, against its quotas."""

from collections import Counter
from typing import Any

import click

from extender.cache.cluster import Cluster
from extender.cli import options, output
from extender.cli.snapshot import Source, Wanted
from policy.accounting.quota import QuotaLine
from policy.model import kinds, matching, quantity
from policy.model.fields import Json
from policy.model.matching import Selector
from policy.placement.node_info import PodInfo


@click.command("usage")
@click.argument("names", metavar="[NAMESPACE]...", nargs=-1)
@options.source
@options.scope
@options.selector("Only pods with these labels. Quotas still count all.")
@options.output
def command(names: tuple[str, ...], selector: Selector, form: str, **source: Any) -> None:
    """Show each namespace's requested and claimed resources and devices, against its quotas.

    Only pods that have a node count. Here --namespace is the same as -n.
    """
    origin = Source(**source)
    wanted = {*names, *filter(None, [origin.scope, origin.namespace])}
    origin = origin._replace(scope=min(wanted) if len(wanted) == 1 else None, namespace=None)
    reading = origin.read(Wanted([kinds.QUOTA], partial=True, counts_quota=True))
    cluster = reading.cluster
    by_namespace: dict[str, list[PodInfo]] = {name: [] for name in wanted or dict(cluster.resource_quotas.items.keys())}
    for pod_info in cluster.ledger.pod_infos.values():
        pod = pod_info.pod
        if (not wanted or pod.namespace in wanted) and matching.selects(selector, pod.attributes.labels):
            by_namespace.setdefault(pod.namespace, []).append(pod_info)
    report = {
        "namespaces": [_describe(cluster, *item) for item in sorted(by_namespace.items())],
        "forbidden": reading.forbidden,
        "policy": reading.policy,
    }
    output.print_report(report, form, _print)


def _describe(cluster: Cluster, name: str, pod_infos: list[PodInfo]) -> Json:
    total = quantity.total(pod_info.total for pod_info in pod_infos)
    requested = quantity.total(pod_info.requested for pod_info in pod_infos)
    claims = map(cluster.claims.items.get, {key for pod_info in pod_infos for key in pod_info.pod.claim_keys()})
    devices = {result.device for claim in claims if claim for result in claim.results or () if not result.admin}
    return {
        "name": name,
        "pods": len(pod_infos),
        "resources": {
            resource: {
                "requested": quantity.format_amount(resource, requested.get(resource, 0)),
                "claimed": quantity.format_amount(resource, amount - requested.get(resource, 0)),
                "total": quantity.format_amount(resource, amount),
            }
            for resource, amount in sorted(total.items())
        },
        "devices": dict(sorted(Counter(device.pool.driver for device in devices).items())),
        "quotas": list(map(_quota_line, cluster.quotas.usage(name))),
    }


def _quota_line(line: QuotaLine) -> Json:
    used, hard = (quantity.format_amount(line.resource, amount) for amount in (line.used, line.hard))
    return {
        "name": line.quota,
        "resource": line.resource,
        "used": used,
        "hard": hard,
        "exceeded": line.used > line.hard,
    }


def _print(report: Json, wide: bool) -> None:
    rows = []
    for namespace in report["namespaces"]:
        lines = {name: list(amounts.values()) for name, amounts in namespace["resources"].items()}
        lines |= {f"devices/{driver}": ["0", str(n), str(n)] for driver, n in namespace["devices"].items()}
        lines |= {q["resource"]: ["", "", q["used"]] for q in namespace["quotas"] if q["resource"] not in lines}
        for resource, amounts in lines.items():
            quotas = [
                "{name}: {used} of {hard}".format(**line) + (" EXCEEDED" if line["exceeded"] else "")
                for line in namespace["quotas"]
                if line["resource"] == resource
            ]
            rows.append((namespace["name"], resource, *amounts, *([str(namespace["pods"])] if wide else []), quotas))
    headers = ("NAMESPACE", "RESOURCE", "REQUESTED", "CLAIMED", "TOTAL", *(["PODS"] if wide else []), "QUOTA")
    output.print_table(headers, rows)
    output.note()
    if report["forbidden"]:
        output.note(f"You may not list {', '.join(report['forbidden'])} across the cluster.")
        output.note("So this is one namespace, and its claims count as dra-extender recorded them on its pods.")
