"""The checks on other programs that read what we write: autoscalers and Kueue."""

from extender.cache.cluster import Cluster
from extender.doctor.facts import Facts
from extender.doctor.finding import Finding
from extender.doctor.install_checks import TRUE, flag, is_webhook_only, scheduler_name
from policy.admission import mirroring
from policy.model import fields, quantity
from policy.model.pods import Pod


def autoscalers(facts: Facts, cluster: Cluster) -> Finding:
    """Covers those of nodes and those of pods. Only the first can fail, so its status stands if both have findings."""
    of_nodes, of_pods = _node_autoscalers(facts), _pod_autoscalers(facts, cluster)
    if of_pods and of_nodes.status != "ok":
        return Finding(of_nodes.status, f"{of_nodes.message} {of_pods.message}", f"{of_nodes.fix} {of_pods.fix}")
    return of_pods or of_nodes


def _pod_autoscalers(facts: Facts, cluster: Cluster) -> Finding | None:
    mirrored: dict[str, list[Pod]] = {}
    for pod in cluster.pods.items.values():
        if pod.resources.mirrored:
            mirrored.setdefault(pod.namespace, []).append(pod)
    misled = sorted(
        f"{found.target} in {found.namespace} ({found})"
        for found, selector in facts.pod_autoscalers.items()
        if any(
            found.sizes(None, pod.attributes.labels, selector) and mirroring.misleads(pod, found)
            for pod in mirrored.get(found.namespace, ())
        )
    )
    if not misled:
        return None
    message = f"These have pods that were mirrored before their autoscaler, which misreads them: {', '.join(misled)}."
    return Finding("warn", message, "Run `kubectl rollout restart` on each. Its new pods are left unmirrored.")


def _node_autoscalers(facts: Facts) -> Finding:
    name = scheduler_name(facts)
    for container in facts.autoscalers:
        allowed = flag(container, "allowed-scheduler-names")
        if allowed and name not in allowed.split(",") and not is_webhook_only(facts):
            fix = f"Add {name} to its --allowed-scheduler-names."
            return Finding("fail", "cluster-autoscaler cannot see our pods, and may remove their nodes.", fix)
        variables = {item.get("name"): item.get("value") for item in fields.sections(container, "env")}
        ignores = flag(container, "ignore-dra-requests") or variables.get("IGNORE_DRA_REQUESTS") or "true"
        if "karpenter" in fields.text(container, "image") and ignores.lower() in TRUE:
            return Finding("warn", "Karpenter skips every pod that has claims.", "Give it IGNORE_DRA_REQUESTS=false.")
    return Finding("ok", f"Found {len(facts.autoscalers)} autoscalers in the cluster, and no setting that defeats us.")


def kueue(facts: Facts, cluster: Cluster) -> Finding:
    if not facts.kueue:
        return Finding("ok", "No configuration of Kueue was found.")
    for mapping in fields.sections(fields.section(facts.kueue, "resources"), "deviceClassMappings"):
        if facts.webhook and quantity.is_compute(name := fields.text(mapping, "name")):
            classes = ", ".join(fields.texts(mapping, "deviceClassNames"))
            message = f"Kueue maps {classes} to {name}, and also reads our figure, so it charges mirrored pods twice."
            return Finding("warn", message, f"In its deviceClassMappings, use a name other than {name}.")
    return Finding("ok", "Kueue charges no claim twice.")
