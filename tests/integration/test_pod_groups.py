"""PodGroups that own and reserve claims, and gangs as victims."""

import pytest

from extender.sandbox import objects
from extender.sandbox.client import results, until
from policy.model import kinds
from tests.integration.test_quota import limit
from tests.support.cluster import CPU, GPU
from tests.support.sandbox import HOME, MINOR, STOCK

pytestmark = [pytest.mark.skipif(MINOR != 36, reason="these use 1.36's PodGroup API"), pytest.mark.gates("gangs")]


async def group(cluster, name, size, template=None, namespace="default"):
    """Returns what makes a pod a member."""
    claims = [{"name": template, "resourceClaimTemplateName": template}] if template else []
    spec = {"schedulingPolicy": {"gang": {"minCount": size}}, "resourceClaims": claims}
    metadata = {"name": name, "namespace": namespace}
    await cluster.create(
        {"apiVersion": "scheduling.k8s.io/v1alpha2", "kind": "PodGroup", "metadata": metadata, "spec": spec}
    )
    member = {"schedulingGroup": {"podGroupName": name}, "namespace": namespace}
    return member | ({"templates": [template]} if template else {})


async def test_members_share_their_groups_gpu_and_quota_counts_it_once(own_cluster):
    cluster = own_cluster
    await cluster.gpu_node("n1")
    await limit(cluster, {"requests.example.com/gpus": "1"}, namespace="default")
    mappings = [{"name": "example.com/gpus", "deviceClassNames": [GPU]}]
    await cluster.start(policy={"quota": {"enforce": True, "deviceClassMappings": mappings}})
    member = await group(cluster, "crew", 2, "gpu")
    for name in "ab":
        await cluster.add(name, 1, **member)
    assert [await cluster.devices_of(await cluster.bound(name)) for name in "ab"] == [["gpu-0"]] * 2
    (claim,) = await cluster.all(kinds.CLAIM, "default")
    assert [consumer["resource"] for consumer in claim["status"]["reservedFor"]] == ["podgroups"]
    await cluster.add("outsider", templates=["gpu"])
    await cluster.rejected("outsider", "QuotaExceeded")

    late = await cluster.add("late", 99, scheduler="nobody", **member)

    async def resolved():
        return (await cluster.pod("late"))["status"].get("resourceClaimStatuses")

    await until(resolved, "the claim's name")
    assert "Insufficient cpu" in await cluster.bind(late, "n1")
    assert results(await cluster.get(kinds.CLAIM, claim["metadata"]["name"], "default")) == results(claim)


async def test_a_refused_bind_frees_a_groups_claim_that_no_member_uses(own_cluster):
    cluster = own_cluster
    await cluster.cpu_nodes("tight", cpus=2, devices=8)
    await cluster.cpu_nodes("roomy", cpus=8)
    await cluster.create(objects.template("four", objects.request(CPU, 4)))
    await cluster.start_extender()
    cluster.start_scheduler(filterVerb="", prioritizeVerb="", preemptVerb="")
    member = await group(cluster, "crew", 1, "four")
    await cluster.add("a", nodeSelector={"kubernetes.io/hostname": "tight"}, **member)
    await until(lambda: cluster.events("BindRefused"), "the refusal")
    await cluster.delete(await cluster.pod("a"))
    pod = await cluster.place("b", nodeSelector={"kubernetes.io/hostname": "roomy"}, **member)
    assert len(await cluster.devices_of(pod)) == 4
    await cluster.holds("roomy", 4)


@pytest.mark.parametrize("size", ["cpu", "claimed"])
async def test_no_part_of_a_gang_is_evicted_where_a_whole_pod_would_do(own_cluster, size):
    cluster = own_cluster
    await cluster.cpu_nodes("n1", "n2", "n3", cpus=4, devices=8)
    await cluster.start()
    member = await group(cluster, "crew", 2)
    for name, node in (("a", "n1"), ("b", "n2")):
        await cluster.add(
            name, priorityClassName="low", nodeSelector={"kubernetes.io/hostname": node}, **{size: 4}, **member
        )
    for name in "ab":
        await cluster.run(await cluster.bound(name))
    await cluster.run(await cluster.place("single", priorityClassName="mid", **{size: 4}))
    await cluster.add("urgent", 4, priorityClassName="high")
    await cluster.evicted("single")
    await cluster.delete(await cluster.pod("single"))
    assert (await cluster.bound("urgent"))["spec"]["nodeName"] == "n3"


async def test_a_gang_with_a_plain_launcher_starts_although_only_claims_are_routed(own_cluster):
    cluster = own_cluster
    await cluster.cpu_nodes("n1")
    await cluster.start_usual(route_all=False)
    member = await group(cluster, "crew", 2)
    await cluster.add("launcher", 1, scheduler=STOCK, **member)
    await cluster.add("worker", claimed=4, scheduler=STOCK, **member)
    assert [(await cluster.bound(name))["spec"]["schedulerName"] for name in ("launcher", "worker")] == [HOME] * 2
