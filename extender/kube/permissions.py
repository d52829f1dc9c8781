"""Everything that `serve` asks of the API server, so that a gap is named at start and not in an outage."""

from collections.abc import Iterable

from extender.kube.discovery import Permission, Server
from extender.kube.lease import LEASE
from policy.model import features, kinds
from policy.model.kinds import RESOURCE_GROUP, Kind


def to_watch(watched: Iterable[Kind], server: Server, lease: tuple[str, str] | None) -> list[Permission]:
    verbs = ("list", "watch")
    needed = [Permission(verb, k.group, k.plural) for k in watched if server.path(k) for verb in verbs]
    return needed + [Permission(verb, LEASE.group, LEASE.plural, *lease) for verb in verbs if lease]


def to_renew(namespace: str, name: str) -> list[Permission]:
    return [
        Permission("create", LEASE.group, LEASE.plural, namespace),
        Permission("patch", LEASE.group, LEASE.plural, namespace, name),
    ]


def to_enforce(server: Server, namespace: str, preempts: bool, taints: bool) -> list[Permission]:
    claims = kinds.CLAIM.plural
    needed = [
        Permission("get", "", "pods"),
        Permission("patch", "", "pods/status"),
        Permission("create", "", "pods/binding"),
        Permission("create", "", "events"),
        Permission("get", RESOURCE_GROUP, claims),
        Permission("patch", RESOURCE_GROUP, f"{claims}/status"),
        *(Permission(verb, RESOURCE_GROUP, claims, namespace) for verb in ("create", "patch", "delete")),
    ]
    if features.of(server.minor).authorizes_claim_binding:
        needed.append(Permission("patch", RESOURCE_GROUP, f"{claims}/binding"))
    if preempts:
        needed.append(Permission("create", "", "pods/eviction"))
    if taints:
        needed += [Permission(v, RESOURCE_GROUP, kinds.TAINT_RULE.plural) for v in ("create", "patch", "delete")]
    return needed
