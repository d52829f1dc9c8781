"""The checks on the cluster's devices and pods."""

from extender.cache.cluster import Cluster
from extender.doctor.facts import Facts
from extender.doctor.finding import Finding
from policy.devices import health
from policy.model import features


def drivers(facts: Facts, cluster: Cluster) -> Finding:
    if unmapped := cluster.inventory.unmapped_drivers():
        fix = "Give each a rule in the policy. `nodeAllocatableResources: {}` says that its devices cost nothing."
        return Finding("warn", f"The devices of {', '.join(unmapped)} are not counted.", fix)
    return Finding("ok", "Every driver's devices are counted.")


def pools(facts: Facts, cluster: Cluster) -> Finding:
    if bad := sorted("/".join(pool.id) for pool in cluster.inventory.pools.values() if not pool.valid):
        message = (
            f"{len(bad)} pools, such as {bad[0]}, are incomplete or invalid. The scheduler may not use their devices, "
            "and gives up on any pod that asks their nodes for all devices, of whichever driver."
        )
        return Finding("warn", message, "Read the driver's log: the API server may have refused one of its slices.")
    return Finding("ok", "Every pool is complete.")


def hidden_claims(facts: Facts, cluster: Cluster) -> Finding:
    if pods := sorted(str(pod_info.pod) for pod_info in cluster.ledger.pod_infos.values() if pod_info.hidden):
        message = (
            f"The claims of {len(pods)} pods, such as {pods[0]}, are hidden from autoscalers and other schedulers."
        )
        fix = "With the webhook on, make them again, unless an autoscaler sizes them. `nodes -o wide` lists them."
        return Finding("warn", message, fix)
    return Finding("ok", "No claim is hidden.")


def nodes(facts: Facts, cluster: Cluster) -> Finding:
    listed = cluster.ledger.node_infos
    if closed := sorted(name for name, node_info in listed.items() if node_info.closed):
        fix = "Correct or delete the object that `nodes` names."
        return Finding("fail", f"{len(closed)} nodes, such as {closed[0]}, hold an object that we cannot read.", fix)
    if over := sorted(name for name, node_info in listed.items() if node_info.overcommitted()):
        fix = "Move pods off them. `drain-check NODE` says where they could go."
        return Finding("warn", f"{len(over)} nodes, such as {over[0]}, are overcommitted.", fix)
    return Finding("ok", f"None of the {len(listed)} nodes is overcommitted.")


def devices(facts: Facts, cluster: Cluster) -> Finding:
    inventory = cluster.inventory
    if twice := sorted(filter(inventory.is_held_twice, inventory.devices())):
        pods = " and ".join(map(str, cluster.holders_of(twice[0]))) or "two claims"
        message = f"{len(twice)} exclusive devices are held twice, such as {twice[0]}, by {pods}."
        return Finding("fail", message, "Delete one of the two pods. `devices` marks them all.")
    if broken := cluster.broken_devices():
        device, finding = next(iter(broken.items()))
        where = f" on node {node}" if (node := inventory.node_of(device)) else ""
        message = f"{len(broken)} devices are broken, such as {device}{where}: {finding.message}"
        return Finding("warn", message, "`devices --out-of-service` lists them, with their holders.")
    return Finding("ok", "No device is broken, or held twice.")


def health_sources(facts: Facts, cluster: Cluster) -> Finding:
    if sources := cluster.inventory.health_sources():
        return Finding("ok", f"Devices' health comes from: {', '.join(sources)}.")
    if not cluster.inventory.pools:
        return Finding("ok", "There are no devices.")
    if _kubelets_report(facts):
        first = "Use a driver that streams its devices' health"
    elif features.of(cluster.minor).reports_health_by_alias:
        first = "Turn on ResourceHealthStatus"
    else:
        first = "Upgrade to 1.36 (on 1.34 ResourceHealthStatus can leave a pod in ContainerCreating)"
    fix = f"{first}, add a health rule to the policy, or have your monitoring run `quarantine --fault`."
    return Finding("warn", f"Nothing reports on any device, so all are {health.UNKNOWN}.", fix)


def known_bugs(facts: Facts, cluster: Cluster) -> Finding:
    version = features.of(cluster.minor)
    device_sets = {s.device_set for pool in cluster.inventory.pools.values() for s in pool.slice_infos}
    slices = [[device_info.device for device_info in device_set.items] for device_set in device_sets]
    exposed = []
    if version.checks_first_device_capacity and any(sum(d.shareable for d in devices) > 1 for devices in slices):
        exposed.append((features.IDLE_DEVICE_BUG, "Upgrade to 1.36."))
    if version.leaks_counters and any(device.counters for devices in slices for device in devices):
        bug = "The scheduler can spend shared counters on a device that it does not take, and refuse a claim that fits."
        exposed.append((bug, "Upgrade to 1.37."))
    if _kubelets_report(facts) and not version.reports_health_by_alias and slices:
        bug = (
            "A 1.34 kubelet reports no health for a claim that is made from a template. With ResourceHealthStatus, it "
            "leaves a pod in ContainerCreating if two devices of its named claim share their first CDI id."
        )
        exposed.append((bug, "Upgrade to 1.36."))
    if not exposed:
        return Finding("ok", "This cluster is exposed to none that we know.")
    return Finding("warn", " ".join(bug for bug, _ in exposed), max(fix for _, fix in exposed))


def _kubelets_report(facts: Facts) -> bool:
    return any(s.labels.get("name") == "ResourceHealthStatus" and s.value for s in facts.server_metrics)
