"""Seeded random pods go to the stock scheduler, and our filters must rule out exactly the nodes that it does."""

import asyncio
import random
from collections import Counter

import pytest
from aiohttp import web

from extender.analysis.inquiry import Inquiry
from extender.cli.snapshot import Source
from extender.sandbox import objects
from extender.sandbox.client import failure, path_of, until
from extender.verbs import configuration
from policy.model import kinds
from policy.planning.workload import Member
from tests.support import storage
from tests.support.cluster import NAMESPACES
from tests.support.sandbox import MINOR

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
KEYS = ["kubernetes.io/hostname", "zone", "rack"]
NODES = [f"n{n}" for n in range(9)]
RESTARTS_ALL = "RestartAllContainersOnContainerExits"


def node(chance, name):
    labels = {"zone": chance.choice("abc"), "rack": chance.choice("xy"), storage.ZONE: chance.choice("abc")}
    made = objects.node(name, labels={key: value for key, value in labels.items() if chance.random() < 0.85})
    made["status"]["declaredFeatures"] += [RESTARTS_ALL] * (chance.random() < 0.6)
    return made | {"spec": {"taints": [{"key": "t", "effect": "NoSchedule"}] if chance.random() < 0.2 else []}}


def selector(chance):
    differs = {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": [chance.choice("pq")]}]}
    return chance.choices([{"matchLabels": {"app": chance.choice("pqrs")}}, differs, {}, None], [8, 1, 1, 0.5])[0]


def term(chance):
    scopes = [
        {},
        {"namespaces": ["team"]},
        {"namespaceSelector": {}},
        {"namespaceSelector": {"matchLabels": {"a": "b"}}},
    ]
    made = {"topologyKey": chance.choice(KEYS), "labelSelector": selector(chance), **chance.choice(scopes)}
    keys = chance.choice([{}, {}, {"matchLabelKeys": ["revision"]}, {"mismatchLabelKeys": ["revision"]}])
    return made | (keys if made["labelSelector"] else {})


def spread(chance, key):
    made = {"topologyKey": key, "maxSkew": chance.randint(1, 2), "labelSelector": selector(chance)}
    options = {
        "minDomains": chance.randint(2, 4),
        "nodeAffinityPolicy": "Ignore",
        "nodeTaintsPolicy": "Honor",
        **({"matchLabelKeys": ["revision"]} if made["labelSelector"] else {}),
    }
    return made | {"whenUnsatisfiable": "DoNotSchedule"} | {k: v for k, v in options.items() if chance.random() < 0.3}


def pod(chance, name, bound):
    labels = {"app": chance.choice("pqrs"), "revision": chance.choice("12")}
    made = objects.pod(name, labels=labels, namespace=chance.choice(NAMESPACES), affinity={})
    spec = made["spec"]
    if chance.random() < 0.25:
        port = {"containerPort": 80, "hostPort": chance.choice([80, 81]), "protocol": chance.choice(["TCP", "UDP"])}
        ports = [port | chance.choice([{}, {"hostIP": "127.0.0.1"}, {"hostIP": "127.0.0.2"}])]
        role = chance.choice([{}, {"restartPolicy": "Always"}, None])
        if role is None:
            spec["containers"][0]["ports"] = ports
        else:
            spec["initContainers"] = [{"name": "init", "image": objects.IMAGE, "ports": ports, **role}]
    if chance.random() < (0.08 if bound else 0.25):
        spec["affinity"]["podAntiAffinity"] = {REQUIRED: [term(chance)]}
    if made["metadata"]["namespace"] == "default" and chance.random() < (0.9 if bound else 0.7):
        spec |= storage.using(*sorted({*chance.choices(list(CLAIMS), CLAIMS.values(), k=chance.randint(1, 2))}))
    if bound:
        spec["nodeName"] = chance.choice(NODES)
        return made
    if chance.random() < 0.3:
        spec["affinity"]["podAffinity"] = {REQUIRED: [term(chance) for _ in range(chance.randint(1, 2))]}
    if chance.random() < 0.4:
        spec["topologySpreadConstraints"] = [spread(chance, key) for key in chance.sample(KEYS, chance.randint(1, 2))]
    if chance.random() < 0.2:
        spec["nodeSelector"] = {"rack": "x"}
    if chance.random() < 0.1 and MINOR >= 36:
        rule = {"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [1]}}
        spec["containers"][0] |= {"restartPolicy": "Never", "restartPolicyRules": [rule]}
    return made


CLAIMS = dict.fromkeys(["near", "zoned", "old-zone", "once", "disk", "old-disk", "later", "old-later"], 6)
CLAIMS |= dict.fromkeys(["absent", "immediate", "classless", "odd-class", "asking", "orphan", "lost", "deleted"], 1)
"""How often each is used. The second lot keep a pod from every node."""


async def create_storage(cluster):
    near = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a", "b"]}]}]}
    made = [
        *storage.bound("near", nodeAffinity={"required": near}),
        *storage.bound("zoned", {storage.ZONE: "a__b"}),
        *storage.bound("old-zone", {"failure-domain.beta.kubernetes.io/zone": "c"}),
        *storage.bound("once", mode="ReadWriteOncePod"),
        *storage.bound("disk"),
        *storage.bound("old-disk", csi=None, awsElasticBlockStore={"volumeID": "vol-1"}),
        *storage.bound("lost"),
        *storage.bound("deleted"),
        storage.bound("orphan")[1],
        storage.bound("asking")[0],
        storage.claim("asking", volumeName="asking"),
        storage.claim("classless"),
        storage.claim("odd-class", "absent"),
        *storage.unbound("immediate", volumeBindingMode="Immediate"),
        *storage.unbound("later", zones=["a", "c"]),
        *storage.unbound("old-later", provisioner="kubernetes.io/aws-ebs"),
        *(storage.attach_limit(name, 1 + index % 2) for index, name in enumerate(NODES[:7])),
    ]
    await cluster.create_all(made)
    claims = "/api/v1/namespaces/default/persistentvolumeclaims"
    await cluster.api.patch(f"{claims}/lost/status", {"status": {"phase": "Lost"}})
    await cluster.api.call("DELETE", f"{claims}/deleted")


async def record_offers(cluster, offers):
    """An extender that notes what it is offered, and takes none of it."""

    async def reject(request):
        args = await request.json()
        offers[args["Pod"]["metadata"]["uid"]] = set(args["NodeNames"])
        return web.json_response({"NodeNames": [], "FailedAndUnresolvableNodes": dict.fromkeys(NODES, "noted")})

    (app := web.Application()).router.add_post("/filter", reject)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", port := cluster.sandbox.port()).start()
    return runner, configuration.extender(f"http://127.0.0.1:{port}") | {"preemptVerb": ""}


@pytest.mark.long
async def test_our_filters_leave_the_nodes_that_the_scheduler_offers(own_cluster):
    cluster, offers, seen, wrong = own_cluster, {}, Counter(), []
    runner, recorder = await record_offers(cluster, offers)
    await cluster.api.patch("/api/v1/namespaces/team", {"metadata": {"labels": {"a": "b"}}})
    await create_storage(cluster)
    for chance in map(random.Random, range(3)):
        await cluster.create_all([*(node(chance, n) for n in NODES), *(pod(chance, f"r{n}", True) for n in range(20))])
        for leaving in chance.sample(await cluster.pods(), 3):
            await cluster.api.call("DELETE", path_of(leaving))
        await cluster.create_all([pod(chance, f"p{n}", False) for n in range(100)])
        scheduler = cluster.start_scheduler(extenders=[recorder])

        async def tried():
            return all(p["spec"].get("nodeName") or failure(p) for p in await cluster.pods())

        await until(tried, "every pod to be tried", 120)
        scheduler.kill()
        source = Source(kubeconfig=str(cluster.sandbox.kubeconfig))
        cache = (await asyncio.to_thread(source.load, kinds.OPTIONAL)).cluster
        inquiry = Inquiry(cache)
        for waiting in map(cache.pods.items.get, cache.unbound):
            filters, admit = inquiry.fit(Member(waiting)), waiting.constraints.admit
            found = {name: filters.excluded_by(n) for name, n in cache.ledger.node_infos.items() if admit(n.node)}
            seen.update(found.values())
            if {name for name, excluded in found.items() if not excluded} != offers.get(waiting.uid, set()):
                wrong.append((str(waiting), found, offers.get(waiting.uid), waiting.pending))
        for obj in (*await cluster.pods(), *await cluster.all(kinds.NODE)):
            await cluster.delete(obj)
    await runner.cleanup()
    print(dict(seen))
    assert (wrong[:1], len(seen), min(seen.values()) >= 10) == ([], 8 + (MINOR >= 36), True)
