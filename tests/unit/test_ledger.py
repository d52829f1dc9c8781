"""Any order of events gives the ledger that a rebuild gives."""

import json
import random

import pytest

from extender.analysis import nodes
from extender.cache.cluster import Cluster
from extender.cli import devices
from extender.queue.pending import PendingWorkloads
from extender.sandbox import objects
from policy.config import settings
from policy.model import claim_statuses, kinds
from policy.placement import scoring
from tests.support.builders import DRIVER, allocated, cpu_device, running
from tests.support.cluster import quota, taint_rule

NODES, NAMES, DEVICES = ["n1", "n2"], ["a", "b", "c", "d"], ["d0", "d1", "d2"]
POLICIES = [
    settings.parse_policy(json.dumps({"version": 1, **keys}).encode())
    for keys in (
        {"quota": {"enforce": True, "deviceClassMappings": [{"name": "x/d", "deviceClassNames": [DRIVER]}]}},
        {
            "reserve": {"cpu": 2},
            "quota": {"enforce": True},
            "drivers": [
                {
                    "name": DRIVER,
                    "accounting": "mirrored",
                    "nodeAllocatableResources": cpu_device("", 2)["nodeAllocatableResources"],
                    "unhealthyConditions": [{"type": "Ready", "status": "False"}],
                }
            ],
        },
    )
]


def some_slice(chance):
    node = chance.choice(NODES)
    listed = [
        cpu_device(name, chance.randint(1, 3)) if chance.random() < 0.7 else objects.device(name)
        for name in chance.sample(DEVICES, chance.randint(1, 3))
    ]
    pool = {"name": node, "generation": chance.randint(1, 2), "resourceSliceCount": 1}
    made = objects.resource_slice(
        node, DRIVER, listed, pool=pool, **chance.choice([{}, {}, {"nodeName": None, "allNodes": True}])
    )
    made["metadata"]["name"] = chance.choice(NAMES)
    return made


def some_claim(chance):
    name, node, held = chance.choice(NAMES), chance.choice(NODES), chance.sample(DEVICES, chance.randint(1, 2))
    claim = allocated(name, *held, node=node, adminAccess=chance.random() < 0.1)
    conditions = [{"type": "Ready", "status": chance.choice(["True", "True", "False"])}]
    claim["status"]["devices"] = [{"driver": DRIVER, "pool": node, "device": held[0], "conditions": conditions}]
    return claim if chance.random() < 0.8 else claim | {"status": {}}


def some_pod(chance):
    claims = chance.sample(NAMES, chance.randint(0, 2))
    entry = [{"resourceClaimName": name, "mapping": [{"name": "cpu", "quantity": "5"}]} for name in claims[:1]]
    report = objects.health_status(chance.choice(NAMES), "x=d0", chance.choice(["Healthy", "Unhealthy"]))
    metadata = (
        {"annotations": {claim_statuses.ANNOTATION: json.dumps(entry)}},
        {"ownerReferences": [{"kind": "DaemonSet"}]},
        {},
    )
    status = chance.choice([{}, {}, report, {"phase": "Succeeded"}, {claim_statuses.FIELD: entry}])
    node = chance.choice([*NODES, *NODES, None])
    return running(chance.choice("pqrst"), chance.randint(0, 3), node, status, chance.choice(metadata), claims=claims)


MAKERS = [
    *(some_slice, some_claim, some_pod) * 2,
    lambda chance: objects.node(chance.choice(NODES), chance.choice([8, 16])),
    lambda chance: objects.device_class(DRIVER),
    lambda chance: quota("q", {"cpu": chance.choice([9, 30]), "requests.x/d": 4}, "default"),
    lambda chance: taint_rule("r", chance.choice([{"device": "d0"}, {"pool": "n2"}, {"deviceClassName": DRIVER}])),
]
PROBE = kinds.POD.parse(objects.pod("probe", 1, claims=["probe"]))
PROBE_CLAIM = kinds.CLAIM.parse(objects.claim("probe", objects.request(DRIVER)))


def summary(pending):
    cluster = pending.cluster
    node_infos = [node_info for _, node_info in sorted(cluster.ledger.node_infos.items())]
    verdicts = pending.evaluators.for_pod(PROBE, [PROBE_CLAIM]).verdicts(node_infos)
    return {
        "nodes": [nodes.describe(node_info) for node_info in node_infos],
        "free": [node_info.free for node_info in node_infos],
        "devices": devices.describe_all(cluster),
        "quota": [line._replace(paid=set(line.paid)) for line in cluster.quotas.quota_lines(PROBE)],
        "verdicts": [(verdict.summary, verdict.cost.total) for verdict in verdicts],
        "scores": scoring.scores(node_infos, verdicts, cluster.policy.scoring),
        "priorities": cluster.ledger.priorities,
        "unbound": cluster.unbound,
    }


@pytest.mark.parametrize("seed", range(60))
def test_any_order_of_events_gives_the_ledger_of_a_rebuild(seed):
    chance, current = random.Random(seed), {}
    pending = PendingWorkloads(Cluster(POLICIES[seed % 2]), clock=lambda: 0)
    for step in range(120):
        raw = chance.choice(MAKERS)(chance)
        layout = kinds.BY_NAME[raw["kind"]]
        key = layout.key(raw["metadata"])
        if chance.random() < 0.2:
            current.pop((layout, key), None)
            pending.cluster.stores[layout.name].drop(key)
        else:
            current[layout, key] = raw
            pending.cluster.stores[layout.name].put(key, layout.parse(raw))
        if chance.random() < 0.02:
            list(pending.cluster.adopt(chance.choice(POLICIES)))
        if step % 3 == 0:
            rebuilt = Cluster(pending.cluster.policy)
            for (layout, key), raw in chance.sample(list(current.items()), len(current)):
                rebuilt.stores[layout.name].put(key, layout.parse(raw))
            assert summary(pending) == summary(PendingWorkloads(rebuilt, clock=lambda: 0)), step

    for layout, key in chance.sample(list(current), len(current)):
        pending.cluster.stores[layout.name].drop(key)
    assert (pending.cluster.ledger.pod_infos, pending.cluster.inventory.pools, pending.cluster.users) == ({}, {}, {})
