"""Whether the extender can read the kinds that declare gangs."""

from collections.abc import Iterable
from typing import NamedTuple

from extender.cache.cluster import Cluster
from extender.doctor.finding import Finding
from extender.kube import api as calls
from extender.kube import discovery, installation
from extender.kube.api import Api
from extender.kube.installation import NAME
from policy.model import fields, gang_owners, gang_terms, kinds
from policy.model.fields import Json
from policy.model.kinds import Kind

_CLUSTER_ROLE = kinds.NODE._replace(name="ClusterRole", group="rbac.authorization.k8s.io", plural="clusterroles")


class GangKinds(NamedTuple):
    """The kinds that are served, and the extender's ClusterRole, which is empty if we cannot read it."""

    served: tuple[Kind, ...] = ()
    rules: tuple[Json, ...] = ()


async def gather(api: Api) -> GangKinds:
    served = [kind for kind in gang_owners.KINDS.values() if await discovery.served_gang_owner(api, kind)]
    role = await installation.readable(api, calls.path(_CLUSTER_ROLE, name=NAME))
    return GangKinds(tuple(served), tuple(fields.sections(role, "rules")))


def check(found: GangKinds, cluster: Cluster) -> Finding:
    if denied := [kind for kind in found.served if found.rules and not _may_watch(found.rules, kind)]:
        return Finding(
            "warn",
            f"the ClusterRole {NAME} may not list and watch {_listed(denied)}, so these make no gangs",
            "upgrade the chart, or add those rules to the ClusterRole",
        )
    declarations = {pod.attributes.gang for pod in cluster.pods.items.values() if not pod.finished}
    named = {kind for declared in declarations if declared for kind, _ in gang_terms.owners_named(declared)}
    if missing := [kind for name, kind in gang_owners.KINDS.items() if name in named and kind not in found.served]:
        return Finding(
            "warn",
            f"some pods name {_listed(missing)}, which are not served in a version that we read, so they start singly",
            "install the CRD, or give the pods the annotation dra-extender/gang-size",
        )
    unchecked = "" if found.rules else f"; the ClusterRole {NAME} could not be read, so permissions are not checked"
    return Finding(
        "ok", f"gangs are recognised by their pods, and by {_listed(found.served) or 'no object'}{unchecked}"
    )


def _may_watch(rules: Iterable[Json], kind: Kind) -> bool:
    def allows(rule: Json, verb: str) -> bool:
        wanted = {"verbs": verb, "apiGroups": kind.group, "resources": kind.plural}
        return not rule.get("resourceNames") and all({"*", wanted[key]} & {*fields.texts(rule, key)} for key in wanted)

    return all(any(allows(rule, verb) for rule in rules) for verb in ("list", "watch"))


def _listed(listed: Iterable[Kind]) -> str:
    return ", ".join(f"{kind.plural}.{kind.group}" for kind in listed)
