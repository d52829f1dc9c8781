"""How many devices pods ask for, before any node is chosen."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from extender.cache.cluster import Cluster
from policy.accounting import footprint
from policy.model.claims import ClaimKey
from policy.model.pods import EXTENDED, Pod
from policy.model.quantity import NANO
from policy.model.requests import ClaimSpec

_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([\w.-]+)["']""")


def by_class(cluster: Cluster, pods: Iterable[Pod], counted: set[ClaimKey] | None = None) -> Counter[str]:
    """By DeviceClass. A claim that pods share counts once, and not at all if it is in `counted`, which it is added to.

    Of a request's alternatives the first counts. A share of a device, and a request for all, each count as one.
    """
    counted, asked = set() if counted is None else counted, Counter[str]()
    for pod in pods:
        for spec in _new_claims(cluster, pod, counted):
            for request in (options[0] for options in spec.requests if options and not options[0].admin):
                asked[request.device_class] += request.amount or 1
        for name, amount in footprint.total(pod.resources).items():
            if name in cluster.extended:
                asked[cluster.extended[name]] += amount // NANO
    return asked


def driver_of(cluster: Cluster, class_name: str) -> str:
    """The one that the class's selectors name, or else the class's own name. Empty if there is no such class."""
    if not (device_class := cluster.classes.items.get(class_name)):
        return ""
    return next((found[1] for found in map(_DRIVER.search, device_class.selectors) if found), class_name)


def _new_claims(cluster: Cluster, pod: Pod, counted: set[ClaimKey]) -> Iterator[ClaimSpec]:
    for ref in (ref for ref in pod.claims if ref.alias != EXTENDED):
        if claim := cluster.claims.items.get((pod.namespace, ref.name)):
            if claim.results is None and claim.key not in counted:
                counted.add(claim.key)
                yield claim.spec
        elif template := cluster.templates.items.get((pod.namespace, ref.template)):
            yield template.spec
