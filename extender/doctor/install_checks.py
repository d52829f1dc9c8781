"""The checks on our own pods and settings."""

import re
from collections.abc import Iterator
from datetime import datetime

from extender.cache.cluster import Cluster
from extender.doctor.facts import Facts
from extender.doctor.finding import Finding
from policy.config import settings
from policy.model import documents, features, fields
from policy.model.fields import Json, Malformed
from policy.queue import backoff

SHARED_GATES = [
    "DRAAdminAccess",
    "DRAConsumableCapacity",
    "DRADeviceBindingConditions",
    "DRADeviceTaintRules",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAFractionalCapacityRange",
    "DRAListTypeAttributes",
    "DRANodeAllocatableResources",
    "DRAPartitionableDevices",
    "DRAPrioritizedList",
    "DRAWorkloadResourceClaims",
    "GangScheduling",
    "GenericWorkload",
    "PodLevelResources",
    "TopologyAwareWorkloadScheduling",
    "WorkloadAwarePreemption",
]
"""The gates that the API server and the scheduler both act on."""
_OFF_IN_BETA = {"DRADeviceTaintRules", "DRAWorkloadResourceClaims", "GenericWorkload"}
_HARMLESS_IF_ON = {"GangScheduling"}
"""The chart turns these on wherever gangs are served, and the API server need not have them."""
_BACKOFF_GATE = backoff.FEATURE_GATES.partition("=")[0]
_UNTRIED_SECONDS = 60
TRUE = ("true", "t", "1")


def versions(facts: Facts, cluster: Cluster) -> Finding:
    server = f"The API server is 1.{cluster.minor}"
    if not features.of(cluster.minor).is_supported:
        message = f"{server}, which is newer than dra-extender. Claims are still counted."
        return Finding("warn", message, "Upgrade dra-extender.")
    tag = re.search(r":v?1\.([0-9]+)[^/]*$", fields.text(_scheduler(facts), "image"))
    if not tag:
        return Finding("ok", f"{server}. The scheduler's image does not show its version.")
    emulated = re.search(r"1\.([0-9]+)", flag(_scheduler(facts), "emulated-version"))
    if not (lag := cluster.minor - int((emulated or tag)[1])):
        return Finding("ok", f"{server}, as is the scheduler.")
    if not emulated and tag[1] == fields.text(facts.version, "minor").rstrip("+"):
        fix = f"Add --emulated-version=1.{cluster.minor} to scheduler.extraArgs."
        return Finding("warn", f"{server} by emulation, but the scheduler runs as 1.{tag[1]}.", fix)
    fix = "Run `helm upgrade` with scheduler.image.tag unset, or set it to the cluster's version."
    return Finding("warn" if lag == 1 else "fail", f"{server}, but the scheduler is 1.{tag[1]}.", fix)


def gates(facts: Facts, cluster: Cluster) -> Finding:
    """A gate that the scheduler is not given has its default, which follows from its stage."""
    if not (facts.server_metrics and facts.scheduler):
        return Finding(
            "warn", "The gates could not be compared.", "Run this as a user who may get /metrics and our pods."
        )
    pairs = (pair.partition("=") for pair in flag(_scheduler(facts), "feature-gates").split(","))
    given = {name.strip(): value.strip().lower() in TRUE for name, _, value in pairs}
    wrong, stages = {}, {}
    for sample in facts.server_metrics:
        name = sample.labels.get("name", "")
        stage = stages[name] = sample.labels.get("stage")
        on = given.get(name, stage != "ALPHA" and not (stage == "BETA" and name in _OFF_IN_BETA))
        if name in SHARED_GATES and on != bool(sample.value) and not (on and name in _HARMLESS_IF_ON):
            wrong[name] = str(bool(sample.value)).lower()
    if wrong:
        fix = "Set " + ", ".join(f"scheduler.featureGates.{name}={value}" for name, value in wrong.items()) + "."
        sure = features.of(cluster.minor).is_supported  # We can only guess at a newer version's defaults.
        differ = f"{'differ' if sure else 'may differ'} on {', '.join(wrong)}"
        return Finding(
            "fail" if sure else "warn", f"The scheduler and the API server {differ}, so pods may stay Pending.", fix
        )
    # A gate that has left beta is locked, and a scheduler that is given its other value does not start.
    if stages.get(_BACKOFF_GATE) == "BETA" and given.get(_BACKOFF_GATE, True):
        fix = f"Set scheduler.featureGates.{backoff.FEATURE_GATES}."
        return Finding("warn", f"With {_BACKOFF_GATE} on, the scheduler retries waiting pods without pause.", fix)
    return Finding("ok", "The scheduler's gates agree with the API server's.")


def leader(facts: Facts, cluster: Cluster) -> Finding:
    if is_webhook_only(facts):
        return Finding("ok", "Only the webhook is installed.")
    spec, namespace = fields.section(facts.lease, "spec"), facts.installed.namespace
    look = f"Look at `kubectl -n {namespace} get pods`, and at their logs."
    if not (renewed := fields.text(spec, "renewTime")) or not spec.get("holderIdentity"):
        return Finding(
            "fail", f"No scheduler holds a Lease for the install in {namespace}.", f"Install the chart. {look}"
        )
    if facts.now - datetime.fromisoformat(renewed).timestamp() > 2 * fields.integer(spec, "leaseDurationSeconds"):
        return Finding("fail", f"The scheduler's Lease has not been renewed since {renewed}.", look)
    conditions = fields.sections(fields.section(facts.extender, "status"), "conditions")
    if not any((c.get("type"), c.get("status")) == ("Ready", "True") for c in conditions):
        return Finding("fail", f"The Lease's holder, {spec['holderIdentity']}, has no ready extender.", look)
    return Finding("ok", f"Pod {facts.extender['metadata']['name']} leads, and is ready.")


def calls(facts: Facts, cluster: Cluster) -> Finding:
    if is_webhook_only(facts):
        return Finding("ok", "Only the webhook is installed.")
    name, config = scheduler_name(facts), _scheduler_config(facts)
    if config and not config.get("extenders"):
        return Finding("fail", "The scheduler runs without the extender.", "Set extender.enabled=true.")
    if waiting := sorted(_untried(facts, cluster, name)):
        message = f"Scheduler {name} has not tried {len(waiting)} pods for over a minute, such as {waiting[0]}."
        return Finding("fail", message, "Read the kube-scheduler container's log.")
    if not facts.extender_metrics:
        fix = "Run this as a user who may get pods/proxy, and let the API server reach port 8889."
        return Finding("warn", "The leader's metrics could not be read.", fix)
    binds, bound = _sum(facts, "binds_total"), _sum(facts, "pods_bound_total", scheduler=name)
    if _sum(facts, "observing"):
        return Finding("warn", "The extender only observes, so it refuses nothing.", "Set extender.observe=false.")
    if _sum(facts, "verb_duration_seconds_count"):
        return Finding("ok", f"The scheduler calls the leader, which has answered {binds:g} binds.")
    if bound:
        fix = "Unless it has only just taken over, give the scheduler what `dra-extender scheduler-config` prints."
        return Finding("fail", f"Scheduler {name} has bound {bound:g} pods without calling the leader.", fix)
    return Finding("warn", "The leader has not been called yet.", f"Create a pod with schedulerName {name}.")


def webhook(facts: Facts, cluster: Cluster) -> Finding:
    if not facts.webhook:
        return Finding(
            "warn",
            "There is no webhook, so autoscalers and quota see no claims.",
            "Set webhook.enabled=true and webhook.route=all.",
        )
    look = f"Look at the pods of the Deployment {facts.installed.namespace}/dra-extender-webhook, and at their logs."
    if not all(
        fields.section(hook, "clientConfig").get("caBundle") for hook in fields.sections(facts.webhook, "webhooks")
    ):
        return Finding("fail", "The webhook's configuration has no caBundle, so the API server skips it.", look)
    if facts.webhook_error == "forbidden":
        return Finding("warn", "The webhook could not be probed.", "Run this as a user who may get services/proxy.")
    if facts.webhook_error:
        return Finding("fail", f"The webhook does not answer the API server: {facts.webhook_error}", look)
    return Finding("ok", "The webhook answers the API server.")


def routing(facts: Facts, cluster: Cluster) -> Finding:
    """Pods that the system or we ourselves run have priorities of their own, and say nothing about the users'."""
    containers = fields.sections(fields.section(facts.webhook_pod, "spec"), "containers")
    if not (containers and flag(containers[0], "scheduler-name")):
        return Finding("ok", "The webhook routes no pods.")
    if "--observe" in fields.texts(containers[0], "args"):
        fix = "Set extender.observe=false and webhook.observe=false."
        return Finding("warn", "The webhook only observes, so it routes and mirrors no pod.", fix)
    if "--route-all" in fields.texts(containers[0], "args"):
        return Finding("ok", "All new pods go to our scheduler.")
    pods = (pod for pod in cluster.pods.items.values() if not (pod.finished or pod.attributes.daemon))
    priorities = {p.attributes.priority for p in pods if p.namespace not in ("kube-system", facts.installed.namespace)}
    if len(priorities) < 2:
        return Finding("ok", "Only pods with claims go to our scheduler, and all pods have one priority.")
    message = (
        f"Only pods with claims go to our scheduler, and pods have {len(priorities)} priorities. "
        "The default scheduler can give away the room of a pod's victims."
    )
    return Finding("warn", message, "Set webhook.route=all and policy.preemption.victimSchedulers={default-scheduler}.")


def policy(facts: Facts, cluster: Cluster) -> Finding:
    if "policy.yaml" not in facts.installed.config:
        return Finding("warn", "No installed policy was found.", "Give each command the extender's file with --policy.")
    try:
        settings.parse_policy(fields.text(facts.installed.config, "policy.yaml").encode())
    except Malformed as error:
        fix = "Correct the chart's `policy` value before a pod restarts, as the extender will not start with it."
        return Finding("fail", f"The installed policy is bad: {error}", fix)
    packed, publishing = cluster.policy.packed_drivers, {pool.driver for pool in cluster.inventory.pools}
    if packed and not packed & publishing:
        message = f"scoring.pack names only drivers that publish no devices here: {', '.join(sorted(packed))}."
        others = f", such as {', '.join(sorted(publishing))}" if publishing else ", or install one of those"
        return Finding("warn", message, f"Put your GPUs' driver in policy.scoring.pack{others}.")
    return Finding("ok", "The installed policy is valid.")


def is_webhook_only(facts: Facts) -> bool:
    return bool(facts.webhook) and not facts.installed.self_managed and "scheduler.yaml" not in facts.installed.config


def _scheduler(facts: Facts) -> Json:
    containers = fields.sections(fields.section(facts.scheduler, "spec"), "containers")
    return next((container for container in containers if container.get("name") == "kube-scheduler"), {})


def _scheduler_config(facts: Facts) -> Json:
    found = documents.load(fields.text(facts.installed.config, "scheduler.yaml").encode())
    return fields.section({"scheduler.yaml": next(iter(found), None)}, "scheduler.yaml")


def scheduler_name(facts: Facts) -> str:
    profile = next(iter(fields.sections(_scheduler_config(facts), "profiles")), {})
    return fields.text(profile, "schedulerName") or (
        "default-scheduler" if facts.installed.self_managed else "dra-extender"
    )


def flag(container: Json, name: str) -> str:
    """Its values, joined by commas if it is repeated."""
    line = " ".join(fields.texts(container, "command") + fields.texts(container, "args"))
    return ",".join(re.findall(rf"--{name}[= ](\S+)", line))


def _untried(facts: Facts, cluster: Cluster, scheduler: str) -> Iterator[str]:
    """A member of a gang may be waiting for the others."""
    for pod in map(cluster.pods.items.__getitem__, cluster.unbound):
        ours = pod.attributes.scheduler == scheduler and not pod.attributes.group
        age = facts.now - datetime.fromisoformat(pod.created).timestamp() if pod.created else 0
        if ours and pod.pending and pod.pending.failure is None and age > _UNTRIED_SECONDS:
            yield str(pod)


def _sum(facts: Facts, name: str, **labels: str) -> float:
    samples = (sample for sample in facts.extender_metrics if sample.name == f"dra_extender_{name}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
