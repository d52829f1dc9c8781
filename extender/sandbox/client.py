"""Plays the users and kubelets of a sandbox."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from extender.kube import api as calls
from extender.kube import listing
from extender.kube.api import Api
from extender.sandbox.binaries import SandboxError
from policy.model import kinds
from policy.model.fields import Json
from policy.model.kinds import Kind

T = TypeVar("T")

_PARALLEL = 16


def path_of(obj: Json, named: bool = True, subresource: str = "") -> str:
    group, _, version = obj["apiVersion"].rpartition("/")
    name = obj["kind"].lower()
    plural = f"{name}es" if name.endswith("s") else f"{name[:-1]}ies" if name.endswith("y") else f"{name}s"
    kind = kinds.POD._replace(group=group, version=version, plural=plural)
    metadata = obj["metadata"]
    return calls.path(kind, metadata.get("namespace", ""), metadata["name"] if named else "", subresource)


async def until(check: Callable[[], Awaitable[T | None]], what: str, seconds: float = 60) -> T:
    """The first answer that is true. It asks less often the longer it has waited."""
    began = time.monotonic()
    while not (answer := await check()):
        if (waited := time.monotonic() - began) > seconds:
            raise SandboxError(f"waited {seconds:g} s for {what}")
        await asyncio.sleep(min(0.1 + waited / 5, 1))
    return answer


class Client:
    """Creates, reads and changes objects in a sandbox."""

    def __init__(self, api: Api) -> None:
        self.api = api

    async def create(self, obj: Json) -> Json:
        return await self.api.call("POST", path_of(obj, named=False), obj, seconds=60)

    async def dry_run(self, obj: Json) -> Json:
        """The object as admission would leave it."""
        return await self.api.call("POST", path_of(obj, named=False), obj, {"dryRun": "All"})

    async def create_all(self, objects: Iterable[Json]) -> None:
        remaining = iter(objects)

        async def work() -> None:
            for obj in remaining:
                await self.create(obj)

        await asyncio.gather(*(work() for _ in range(_PARALLEL)))

    async def get(self, kind: Kind, name: str, namespace: str = "") -> Json:
        return await self.api.get(calls.path(kind, namespace, name))

    async def all(self, kind: Kind, namespace: str = "", **query: str) -> list[Json]:
        pages = listing.pages(self.api, calls.path(kind, namespace), dict(query))
        api_version = f"{kind.group}/{kind.version}".lstrip("/")
        return [item | {"kind": kind.name, "apiVersion": api_version} async for page in pages for item in page["items"]]

    async def pod(self, name: str, namespace: str = "default") -> Json:
        return await self.get(kinds.POD, name, namespace)

    async def set_status(self, obj: Json, status: Json) -> Json:
        return await self.api.patch(path_of(obj, subresource="status"), {"status": status})

    async def delete(self, obj: Json) -> None:
        """At once, as there is no kubelet to finish a graceful deletion."""
        await self.api.call("DELETE", path_of(obj), {"gracePeriodSeconds": 0})

    async def bound(self, name: str, namespace: str = "default", seconds: float = 60) -> Json:
        async def placed() -> Json | None:
            pod = await self.pod(name, namespace)
            return pod if pod["spec"].get("nodeName") else None

        return await until(placed, f"pod {name} to be bound", seconds)

    async def claims_of(self, pod: Json) -> list[Json]:
        refs = [*pod["spec"].get("resourceClaims", []), *pod["status"].get("resourceClaimStatuses", [])]
        refs.append(pod["status"].get("extendedResourceClaimStatus", {}))
        names = [ref["resourceClaimName"] for ref in refs if "resourceClaimName" in ref]
        return [await self.get(kinds.CLAIM, name, pod["metadata"]["namespace"]) for name in names]

    async def devices_of(self, pod: Json) -> list[str]:
        return [result["device"] for claim in await self.claims_of(pod) for result in results(claim)]


def results(claim: Json) -> list[Json]:
    return list(claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", []))


def failure(pod: Json) -> str:
    """Why the scheduler last failed to place the pod."""
    conditions = pod["status"].get("conditions", [])
    return next(
        (c.get("message", "") for c in conditions if (c["type"], c["status"]) == ("PodScheduled", "False")),
        "",
    )
