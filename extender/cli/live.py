"""Reads a snapshot from a cluster."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, Protocol

from extender.analysis.snapshot import HOME, LEDGER_KINDS, Reading, Snapshot, Wanted
from extender.analysis.subjects import Admission
from extender.cache.cluster import Cluster
from extender.cli import output
from extender.controllers import gang_owners
from extender.kube import api as calls
from extender.kube import discovery, installation, listing
from extender.kube.api import Api
from extender.kube.discovery import Permission
from extender.kube.errors import ApiError
from extender.kube.installation import Installation
from policy.config import settings
from policy.config.settings import Policy
from policy.model import documents, fields, kinds, workloads
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

_NAMESPACED = (kinds.POD, kinds.CLAIM, kinds.TEMPLATE, kinds.QUOTA, kinds.BUDGET)
_PROGRESS_EVERY = 200
_REFUSALS = (400, 403, 404, 422, 500)
"""The statuses by which admission refuses a pod. A webhook that fails closed gives 500."""


class _Source(Protocol):
    @property
    def kubeconfig(self) -> str | None: ...
    @property
    def context(self) -> str | None: ...
    @property
    def policy_file(self) -> str | None: ...
    @property
    def namespace(self) -> str | None: ...
    @property
    def scope(self) -> str | None: ...


async def read(source: _Source, wanted: Wanted, policy: Policy, named: str) -> Reading:
    async with calls.connect(source.kubeconfig, source.context) as api:
        server, installed = await discovery.discover(api), await installation.find(api, source.namespace)
        if not source.policy_file and "policy.yaml" in installed.config:
            policy, named = _installed_policy(installed, wanted.any_policy) or (policy, named)
        policy = replace(policy, enforces_quota=policy.enforces_quota or wanted.counts_quota)
        homes = [installed.namespace, source.namespace or api.namespace]
        cluster, forbidden = Cluster(policy, homes, server.minor), []
        prefix, usual = (wanted.subject or "").rpartition("/")[0], source.namespace or api.namespace
        custom = await _custom_workloads(api, wanted.subject or "", source.scope or usual)
        namespace = source.scope or ("" if custom or workloads.kind_named(prefix) else prefix) or usual
        optional = [*wanted.optional, *([] if wanted.counts_quota else [kinds.QUOTA])]
        if kinds.JOB in wanted.extra:
            await gang_owners.read(api, cluster.gangs, namespace)
        for kind in kinds.BY_NAME.values():
            if kind in (*LEDGER_KINDS, *wanted.extra) and (where := server.path(kind)):
                try:
                    await _list(api, kind, where, cluster)
                except ApiError as error:
                    if error.status == 403 and kind in kinds.OPTIONAL:
                        continue
                    dispensable = kind in optional or (wanted.only_slices and kind is not kinds.SLICE)
                    if error.status != 403 or not (wanted.partial or dispensable):
                        raise
                    forbidden.append(kind.plural)
                    if wanted.partial:
                        await _list_namespace(api, kind, namespace, cluster)
                    elif kind is kinds.CLAIM:
                        await _list(api, kind, calls.path(kind, installed.namespace), cluster)
        objects = await _admission_objects(api, wanted.subject, namespace) if wanted.subject else []
        snapshot = Snapshot(cluster, api.namespace, server.taint_rules)
        return Reading(
            snapshot, named, installed.namespace, True, tuple(forbidden), objects + custom, _schedulers(installed)
        )


async def dry_run(source: _Source, pods: Sequence[Json]) -> list[Admission]:
    """Asks the API server to admit each of these pods, which share a namespace, and to store none.

    Both RBAC and admission refuse with 403, so we first ask whether we may create pods at all.
    """
    async with calls.connect(source.kubeconfig, source.context) as api:
        if await discovery.denied(api, [Permission("create", "", "pods", pods[0]["metadata"]["namespace"])]):
            return [Admission()] * len(pods)
        return [await _admit(api, pod) for pod in pods]


async def _admit(api: Api, pod: Json) -> Admission:
    metadata = {key: value for key, value in pod["metadata"].items() if key != "resourceVersion"}
    where, body = calls.path(kinds.POD, metadata["namespace"]), pod | {"apiVersion": "v1", "metadata": metadata}
    try:
        return Admission(await api.call("POST", where, body, {"dryRun": "All"}))
    except ApiError as error:
        if error.status == 409 and (name := metadata.pop("name", "")):
            return await _admit(api, pod | {"metadata": metadata | {"generateName": f"{name}-"}})
        if error.status not in _REFUSALS:
            raise
        # The API server cannot decode some spellings that we accept in a file, such as `yes`.
        return Admission() if "cannot be handled as a Pod" in str(error) else Admission(refusal=str(error))


def _schedulers(installed: Installation) -> tuple[str, ...]:
    """The names of the schedulers that call the installed extender."""
    if installed.self_managed:
        return ("default-scheduler",)
    config: Json = next(iter(documents.load(fields.text(installed.config, "scheduler.yaml").encode())), {})
    return tuple(fields.text(p, "schedulerName") for p in fields.sections(config, "profiles")) or (HOME,)


def _installed_policy(installed: Installation, may_be_bad: bool) -> tuple[Policy, str] | None:
    named = f"the ConfigMap {installed.namespace}/{installation.NAME}"
    try:
        return settings.parse_policy(fields.text(installed.config, "policy.yaml").encode()), named
    except Malformed as error:
        if may_be_bad:
            return None
        raise Malformed(f"the policy in {named}: {error}") from None


async def _list(api: Api, kind: Kind, where: str, cluster: Cluster) -> None:
    parse, counter = kind.parse, count(1)

    def counted(raw: Json) -> Any:
        if (done := next(counter)) % _PROGRESS_EVERY == 0:
            output.progress(f"Reading {kind.plural}: {done:,}")
        return parse(raw)

    try:
        await listing.replace(api, kind._replace(parse=counted), where, cluster.stores[kind.name])
    finally:
        output.progress("")


async def _list_namespace(api: Api, kind: Kind, namespace: str, cluster: Cluster) -> None:
    """Without the pods there is nothing to tell."""
    try:
        if kind in _NAMESPACED:
            await _list(api, kind, calls.path(kind, namespace), cluster)
    except ApiError as error:
        if error.status != 403 or kind is kinds.POD:
            raise


async def _custom_workloads(api: Api, subject: str, namespace: str) -> list[Json]:
    """The operator's workload that the subject names, unless it names a pod or one of Kubernetes' own kinds."""
    prefix, _, name = subject.rpartition("/")
    if not (prefix and name) or workloads.kind_named(prefix):
        return []
    if "." not in prefix and await installation.readable(api, calls.path(kinds.POD, prefix, name)):
        return []
    for kind in await discovery.kinds_named(api, prefix):
        if raw := await installation.readable(api, calls.path(kind, namespace, name)):
            if not (custom := workloads.as_custom(raw)):
                raise Malformed(f"{kind.name} {name} has no pod template")
            return [custom | {"askedAs": prefix}]
    return []


async def _admission_objects(api: Api, subject: str, namespace: str) -> list[Json]:
    """The workload, if the subject could name one, and the classes that admission would apply to a new pod."""
    found = []
    for kind in (workloads.PRIORITY_CLASS, workloads.RUNTIME_CLASS):
        listed = await installation.readable(api, calls.path(kind))
        found += [item | {"kind": kind.name} for item in fields.sections(listed, "items")]
    prefix, _, name = subject.rpartition("/")
    if name and (workload := workloads.kind_named(prefix)) and workload.name != kinds.POD.name:
        found += filter(None, [await installation.readable(api, calls.path(workload, namespace, name))])
        if workload.name == workloads.DEPLOYMENT.name:
            listed = await installation.readable(api, calls.path(workloads.REPLICA_SET, namespace))
            found += [item | {"kind": workloads.REPLICA_SET.name} for item in fields.sections(listed, "items")]
    return found
