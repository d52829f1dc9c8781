"""What this API server is, and what it lets us do."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from extender.kube import api as calls
from extender.kube.api import Api
from extender.kube.errors import ApiError
from policy.model import fields, gang_owners, kinds
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

T = TypeVar("T")

_REFRESH_SECONDS = 20
_START_ATTEMPTS = 10


class Server(NamedTuple):
    """An API server's minor version, and the version of DeviceTaintRule that it serves, if any."""

    minor: int
    taint_rules: Kind | None

    def path(self, kind: Kind) -> str | None:
        served = self.taint_rules if kind.name == kinds.TAINT_RULE.name else kind
        return calls.path(served) if served else None


class Permission(NamedTuple):
    """One thing that RBAC has to allow us."""

    verb: str
    group: str
    resource: str
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}" + (f" in {self.namespace}" if self.namespace else "")


async def discover(api: Api) -> Server:
    version = await api.get("/version")
    minor = re.match(r"[0-9]+", fields.text(version, "emulationMinor") or fields.text(version, "minor"))
    served = _versions(await api.find(f"/apis/{kinds.RESOURCE_GROUP}") or {})
    if not minor or "v1" not in served:
        raise ApiError(404, f"the API server does not serve {kinds.RESOURCE_GROUP}/v1: it needs to be 1.34 or later")
    return Server(int(minor[0]), await _first_served(api, kinds.TAINT_RULE, served))


def _versions(group: Json) -> list[str]:
    """From the most stable down."""
    return [fields.text(item, "version") for item in fields.sections(group, "versions")]


async def _first_served(api: Api, kind: Kind, versions: Iterable[str]) -> Kind | None:
    for version in versions:
        resources = fields.sections(await api.find(f"/apis/{kind.group}/{version}") or {}, "resources")
        if any(resource.get("name") == kind.plural for resource in resources):
            return kind._replace(version=version)
    return None


async def served_gang_owner(api: Api, kind: Kind) -> Kind | None:
    """The kind in the best version that the server serves and we can read, if there is one."""
    groups = fields.sections(await api.get("/apis"), "groups")
    versions = _versions(next((group for group in groups if group.get("name") == kind.group), {}))
    return await _first_served(api, kind, [version for version in gang_owners.VERSIONS[kind] if version in versions])


async def kinds_named(api: Api, spelling: str) -> list[Kind]:
    """The namespaced kinds that go by a name which kubectl takes, such as `mpijob` or `mpijobs.kubeflow.org`."""
    name, _, wanted = spelling.lower().partition(".")

    async def of(group: Json) -> list[Kind]:
        version = fields.text(fields.section(group, "preferredVersion"), "version")
        with suppress(ApiError):  # An aggregated API may be down.
            return [
                kinds.POD._replace(name=item["kind"], group=group["name"], plural=item["name"], version=version)
                for item in fields.sections(await api.get(f"/apis/{group['name']}/{version}"), "resources")
                if item.get("namespaced") and "/" not in item["name"]
                if name in (item["name"], item["kind"].lower(), *fields.texts(item, "shortNames"))
            ]
        return []

    groups = [group for group in fields.sections(await api.get("/apis"), "groups") if wanted in ("", group["name"])]
    return [kind for found in await asyncio.gather(*map(of, groups)) for kind in found]


class Discovery:
    """The latest `Server`.

    Asks again from time to time, as an upgrade changes the answer under a running process.
    """

    server: Server

    def __init__(self, api: Api) -> None:
        self._api = api

    async def first(self) -> Server:
        self.server = await patiently(lambda: discover(self._api))
        return self.server

    async def refreshed(self) -> Server:
        """Waits for the next turn to ask. If the server does not answer, the last answer stands."""
        await asyncio.sleep(_REFRESH_SECONDS)
        with suppress(ApiError, Malformed):
            self.server = await discover(self._api)
        return self.server

    def path(self, kind: Kind) -> str | None:
        return self.server.path(kind)


async def patiently(call: Callable[[], Awaitable[T]]) -> T:
    """A server that is there but overloaded gets a few more chances."""
    for _ in range(_START_ATTEMPTS - 1):
        try:
            return await call()
        except ApiError as error:
            if error.status != 429 and error.status < 500:
                raise
            await asyncio.sleep(min(error.retry_after or 1, _REFRESH_SECONDS))
    return await call()


async def denied(api: Api, permissions: Iterable[Permission]) -> list[Permission]:
    async def allowed(permission: Permission) -> bool:
        resource, _, subresource = permission.resource.partition("/")
        attributes = permission._asdict() | {"resource": resource, "subresource": subresource}
        where = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = await api.post(where, {"spec": {"resourceAttributes": attributes}})
        return fields.flag(fields.section(review, "status"), "allowed")

    wanted = list(permissions)
    answers = await asyncio.gather(*map(allowed, wanted))
    return [permission for permission, answer in zip(wanted, answers, strict=True) if not answer]
