"""Finds where dra-extender is installed, and the policy that it has."""

from typing import NamedTuple

from extender.kube import api as calls
from extender.kube.api import Api, Query
from extender.kube.errors import ApiError
from policy.model import fields, kinds
from policy.model.fields import Json

NAME = "dra-extender"
CONFIG_MAP = kinds.POD._replace(name="ConfigMap", plural="configmaps")
_BINDING = kinds.NODE._replace(
    name="ClusterRoleBinding", group="rbac.authorization.k8s.io", plural="clusterrolebindings"
)


class Installation(NamedTuple):
    """What the chart has put in the cluster."""

    namespace: str
    config: Json
    """The data of its ConfigMap. Empty if there is none, or we may not read it."""
    self_managed: bool = False


async def find(api: Api, namespace: str | None) -> Installation:
    """Our ClusterRoleBinding is believed first. A tenant could make a ConfigMap of our name, but not that."""
    binding = await readable(api, calls.path(_BINDING, name=NAME))
    binding = binding or await readable(api, calls.path(_BINDING, name=f"{NAME}-webhook"))
    subject = next(iter(fields.sections(binding, "subjects")), {})
    bound, self_managed = fields.text(subject, "namespace"), subject.get("kind") == "User"
    for candidate in filter(None, (bound, namespace or NAME)):
        if config := await readable(api, calls.path(CONFIG_MAP, candidate, NAME)):
            return Installation(candidate, fields.section(config, "data"), self_managed)
    return Installation(namespace or bound or NAME, {}, self_managed)


async def readable(api: Api, where: str, query: Query | None = None) -> Json:
    """Empty if it does not exist, or we may not read it."""
    try:
        return await api.get(where, query)
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return {}
