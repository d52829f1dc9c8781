"""What keeps a pod from starting although its node has been chosen."""

from extender.cache.cluster import Cluster
from policy.model import matching
from policy.model.pods import Pod


def of_claims(cluster: Cluster, pod: Pod) -> tuple[str, str] | None:
    """A cause that is the same for like pods, and a message about this one."""
    node = cluster.nodes.items.get(pod.node)
    for claim in filter(None, map(cluster.claims.items.get, pod.claim_keys())) if pod.phase == "Pending" else ():
        name = claim.key[1]
        if not pod.node and claim.unmet and any(map(pod.is_consumer, claim.consumers)):
            awaited = ", ".join(claim.unmet)
            message = f"Its claim {name} has its devices, and the scheduler waits for their driver to report {awaited}."
            return f"waiting for the binding condition {awaited}", message
        cure = (
            f"It was bound to node {pod.node} without a scheduler, so it never starts: make it again with no nodeName."
        )
        if pod.node and claim.results is None:
            return "bound, but a claim is not allocated", f"Its claim {name} is not allocated. {cure}"
        if node and not matching.selects_node(claim.reach, node.name, node.labels):
            return "bound, but a claim's devices are elsewhere", f"Its claim {name} has devices elsewhere. {cure}"
    return None
