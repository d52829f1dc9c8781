"""Filter's shortcuts (shared forecasts, shared estimates, one comparison for a node) change no verdict."""

import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from extender.cache.cluster import Cluster
from extender.queue.pending import PendingWorkloads
from extender.sandbox import objects
from policy.config.settings import parse_policy
from policy.model import kinds
from tests.support.builders import DRIVER, allocated, cpu_device, running

NODES, NAMES = ["n1", "n2", "n3"], ["d0", "d1", "d2"]
node_names = st.sampled_from(NODES)
TAINTS = [[], [], [], [{"key": "k", "effect": "NoSchedule"}]]
nodes = st.builds(objects.node, node_names, st.integers(1, 8), st.sampled_from(["2Gi", "16Gi", "64Gi"]))
devices = st.tuples(st.sampled_from([1, 1, 1, 3]), st.booleans(), st.sampled_from(TAINTS))
slices = st.builds(
    lambda node, listed: objects.resource_slice(
        node,
        DRIVER,
        [
            cpu_device(name, cpus, {"fast": fast}, taints=taints)
            for name, (cpus, fast, taints) in zip(NAMES, listed, strict=False)
        ],
    ),
    node_names,
    st.lists(devices, min_size=1, max_size=3),
)
claims = st.builds(
    lambda name, device, node: allocated(name, device, node=node),
    st.sampled_from("ab"),
    st.sampled_from(NAMES),
    node_names,
)
pods = st.builds(
    lambda name, cpu, node, claims: running(name, cpu, node, claims=claims),
    st.sampled_from("pq"),
    st.integers(0, 5),
    node_names,
    st.lists(st.sampled_from("ab"), max_size=1),
)
FAST = objects.selectors(f'device.attributes["{DRIVER}"].fast')
requests = st.builds(
    lambda count, selectors, mode: objects.request(DRIVER, count, selectors=selectors, allocationMode=mode),
    st.integers(1, 2),
    st.sampled_from([[], FAST]),
    st.sampled_from(["ExactCount", "ExactCount", "All"]),
)
subjects = st.tuples(st.integers(0, 4), st.sampled_from(["0", "1Gi", "16Gi"]), st.none() | requests)


def judged(verdict):
    return verdict.reason, verdict.resource, verdict.cost.total


@settings(max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(nodes, slices), min_size=2, max_size=4),
    st.lists(
        st.tuples(st.one_of(nodes, slices, claims, pods), st.sampled_from([True, True, True, False])), max_size=12
    ),
    st.lists(subjects, min_size=1, max_size=3),
    st.sampled_from([34, 36]),
)
def test_filters_fast_verdict_equals_the_exact_one(start, changes, subjects, minor):
    """Filter is offered only nodes on which the scheduler has found free devices, so the rest are left out."""
    cluster = Cluster(parse_policy(json.dumps({"version": 1, "reserve": {"cpu": minor % 2 + 1}}).encode()), minor=minor)
    evaluators = PendingWorkloads(cluster, clock=lambda: 0).evaluators
    for raw, present in [
        (objects.device_class(DRIVER), True),
        *((raw, True) for pair in start for raw in pair),
        *changes,
    ]:
        kind = kinds.BY_NAME[raw["kind"]]
        store, key = cluster.stores[kind.name], kind.key(raw["metadata"])
        store.put(key, kind.parse(raw)) if present else store.drop(key)
        node_infos = list(cluster.ledger.node_infos.values())
        for cpu, memory, request in subjects:
            pod = kinds.POD.parse(
                objects.pod("subject", cpu, requests={"memory": memory}, claims=["c"] * bool(request))
            )
            new = [kinds.CLAIM.parse(objects.claim("c", request))] if request else []
            fast = evaluators.for_pod(pod, new).verdicts(node_infos)
            for node_info, verdict in zip(node_infos, fast, strict=True):
                exact = evaluators.for_pod(pod, new, exact=True).verdict(node_info)
                if exact.reason not in ("NoDevices", "DeviceTainted"):
                    assert judged(verdict) == judged(exact)
                    short = any(amount > node_info.free.get(name, 0) for name, amount in exact.cost.needs)
                    assert (verdict.reason == "Insufficient") == short
