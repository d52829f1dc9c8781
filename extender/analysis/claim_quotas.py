"""Kubernetes' own quota on claims, by which the API server refuses to make one. It reads specs, allocated or not."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from extender.cache.cluster import Cluster
from policy.accounting.quota import QuotaLine
from policy.devices.allocator import MAX_DEVICES_PER_CLAIM
from policy.model import classes, features
from policy.model.quantity import NANO
from policy.model.requests import ClaimSpec

_COUNT = "count/resourceclaims.resource.k8s.io"
_DEVICES = ".deviceclass.resource.k8s.io/devices"


class ClaimQuotas:
    """The use of each such limit: that of the claims which we see, or the quota's own status if that is more."""

    def __init__(self, cluster: Cluster) -> None:
        charged = cluster.classes.items.values() if features.of(cluster.minor).charges_extended_quota else ()
        self._more_keys = {
            c.name: (f"requests.{c.extended_resource}", f"requests.{classes.IMPLICIT_RESOURCE_PREFIX}{c.name}")
            for c in charged
            if c.extended_resource
        }
        known = {_COUNT, *(key for keys in self._more_keys.values() for key in keys)}
        specs: dict[str, list[ClaimSpec]] = defaultdict(list)
        for (namespace, _), claim in cluster.claims.items.items() if cluster.resource_quotas.items else ():
            specs[namespace].append(claim.spec)
        self._lines: dict[str, list[QuotaLine]] = defaultdict(list)
        for (namespace, name), quota in sorted(cluster.resource_quotas.items.items()):
            if keys := [key for key in quota.hard if not quota.scopes and (key in known or key.endswith(_DEVICES))]:
                used = self.cost(specs[namespace]) | Counter(dict(quota.used))
                self._lines[namespace] += [QuotaLine(name, k, k, False, quota.hard[k], used[k], ()) for k in keys]

    def lines(self, namespace: str) -> list[QuotaLine]:
        return self._lines[namespace]

    def charge(self, namespace: str, specs: Iterable[ClaimSpec], sign: int = 1) -> None:
        if lines := self._lines[namespace]:
            cost = self.cost(specs)
            self._lines[namespace] = [line._replace(used=line.used + sign * cost[line.key]) for line in lines]

    def cost(self, specs: Iterable[ClaimSpec]) -> Counter[str]:
        """`All` costs the most that a claim can have, and each class pays for its largest alternative."""
        cost: Counter[str] = Counter()
        for spec in specs:
            cost[_COUNT] += NANO
            for options in spec.requests:
                largest: Counter[str] = Counter()
                for request in options:
                    keys = (request.device_class + _DEVICES, *self._more_keys.get(request.device_class, ()))
                    largest |= Counter(dict.fromkeys(keys, (request.amount or MAX_DEVICES_PER_CLAIM) * NANO))
                cost += largest
        return cost
