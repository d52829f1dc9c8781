"""Sums what each namespace's pods request and claim, against its quotas."""

from collections.abc import Collection

from extender.analysis.claim_quotas import ClaimQuotas
from extender.cache.cluster import Cluster
from policy.accounting.quota import QuotaLine
from policy.devices import shares
from policy.model import matching, quantity
from policy.model.fields import Json
from policy.model.matching import Selector
from policy.state.node_info import PodInfo


def by_namespace(cluster: Cluster, wanted: Collection[str], selector: Selector) -> list[Json]:
    """With none wanted, each that has a quota or a bound pod."""
    found: dict[str, list[PodInfo]] = {name: [] for name in wanted or dict(cluster.resource_quotas.items.keys())}
    for pod_info in cluster.ledger.pod_infos.values():
        pod = pod_info.pod
        if (not wanted or pod.namespace in wanted) and matching.selects(selector, pod.attributes.labels):
            found.setdefault(pod.namespace, []).append(pod_info)
    claim_quotas = ClaimQuotas(cluster)
    return [_describe(cluster, name, found[name], claim_quotas.lines(name)) for name in sorted(found)]


def _describe(cluster: Cluster, name: str, pod_infos: list[PodInfo], of_claims: list[QuotaLine]) -> Json:
    total = quantity.total(pod_info.total for pod_info in pod_infos)
    requested = quantity.total(pod_info.requested for pod_info in pod_infos)
    claims = {key for pod_info in pod_infos for key in pod_info.pod.claim_keys()}
    cards = shares.held_by(filter(None, map(cluster.claims.items.get, claims)), cluster.inventory.pools)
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
        "devices": {driver: shares.rounded(share) for driver, share in sorted(cards.items())},
        "quotas": list(map(_quota_line, cluster.quotas.usage(name) + of_claims)),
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
