"""Reads a snapshot from a cluster."""

from dataclasses import replace
from itertools import count
from typing import Any

from extender.cache.cluster import Cluster
from extender.cli import files, output
from extender.cli.snapshot import LEDGER_KINDS, Reading, Snapshot, Source, Wanted
from extender.kube import api as calls
from extender.kube import discovery, installation, listing
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.installation import Installation
from policy.config import settings
from policy.config.settings import Policy
from policy.model import fields, kinds, workloads
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

_NAMESPACED = (kinds.POD, kinds.CLAIM, kinds.TEMPLATE, kinds.QUOTA, kinds.BUDGET)
_PROGRESS_EVERY = 200


async def read(source: Source, wanted: Wanted, policy: Policy, named: str) -> Reading:
    async with calls.connect(source.kubeconfig, source.context) as api:
        server, installed = await discovery.discover(api), await installation.find(api, source.namespace)
        if not source.policy_file and "policy.yaml" in installed.config:
            policy, named = _installed_policy(installed, wanted.any_policy) or (policy, named)
        policy = replace(policy, enforces_quota=policy.enforces_quota or wanted.counts_quota)
        homes = [installed.namespace, source.namespace or api.namespace]
        cluster, forbidden = Cluster(policy, homes, server.minor), []
        prefix = (wanted.subject or "").rpartition("/")[0]
        namespace = (
            source.scope or ("" if workloads.kind_named(prefix) else prefix) or source.namespace or api.namespace
        )
        for kind in kinds.BY_NAME.values():
            needed = kind in (*LEDGER_KINDS, *wanted.extra) and (kind is not kinds.QUOTA or policy.enforces_quota)
            if needed and (where := server.path(kind)):
                try:
                    await _list(api, kind, where, cluster)
                except ApiError as error:
                    if error.status == 403 and kind in kinds.FOR_OTHER_FILTERS:
                        continue
                    if error.status != 403 or not (wanted.partial or (wanted.only_slices and kind is not kinds.SLICE)):
                        raise
                    forbidden.append(kind.plural)
                    if wanted.partial:
                        await _list_namespace(api, kind, namespace, cluster)
                    elif kind is kinds.CLAIM:
                        await _list(api, kind, calls.path(kind, installed.namespace), cluster)
        objects = await _admission_objects(api, wanted.subject, namespace) if wanted.subject else []
        snapshot = Snapshot(cluster, api.namespace, server.taint_rules)
        return Reading(snapshot, named, installed.namespace, True, tuple(forbidden), objects)


def _installed_policy(installed: Installation, may_be_bad: bool) -> tuple[Policy, str] | None:
    named = f"the ConfigMap {installed.namespace}/{installation.NAME}"
    try:
        return settings.parse_policy(fields.text(installed.config, "policy.yaml").encode()), named
    except Malformed as error:
        if may_be_bad:
            return None
        raise Malformed(f"the policy in {named}: {error}") from None


async def _list(api: Api, kind: Kind, where: str, cluster: Cluster) -> None:
    parse, counter = files.parser_of(kind), count(1)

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


async def _admission_objects(api: Api, subject: str, namespace: str) -> list[Json]:
    """The workload, if the subject could name one, and the classes that admission would apply to a new pod."""
    found = []
    for kind in (workloads.PRIORITY_CLASS, workloads.RUNTIME_CLASS):
        listed = await installation.readable(api, calls.path(kind))
        found += [item | {"kind": kind.name} for item in fields.sections(listed, "items")]
    prefix, _, name = subject.rpartition("/")
    if name and (workload := workloads.kind_named(prefix)) and workload.name != kinds.POD.name:
        found += filter(None, [await installation.readable(api, calls.path(workload, namespace, name))])
    return found
