"""Sorts nodes into groups that a pod's own preferences cannot tell apart.

Packing then favours the best node of each group, so the scheduler's scores for those preferences choose the group.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from policy.model import matching
from policy.model.matching import Requirement
from policy.model.pods import Pod, PodAttributes
from policy.model.preferences import PodPreference, Preferences
from policy.state.node_info import NodeInfo

_HOSTNAME = "kubernetes.io/hostname"
_MAX_TERMS = 16


class SentPod(NamedTuple):
    """A pod in flight, and the nodes that scored best for it."""

    pod: Pod
    nodes: Sequence[str]


def groups(
    pod: Pod, preferences: Preferences, node_infos: Sequence[NodeInfo], sent: Collection[SentPod] | None
) -> Sequence[Hashable]:
    """A key for each node. Without `sent` we look at no pods, so a wish about single nodes sets every node apart."""
    by_host = [term for term in preferences.pods if term.topology_key == _HOSTNAME]
    if len(preferences.nodes) + len(preferences.pods) > _MAX_TERMS or (by_host and sent is None):
        return node_infos
    nodes = [node_info.node for node_info in node_infos]
    columns: list[Iterable[Hashable]] = [
        [matching.selects_node((term,), node.name, node.labels) for node in nodes] for term in preferences.nodes
    ]
    for key in {term.topology_key for term in preferences.pods} - {_HOSTNAME}:
        columns.append([node.labels.get(key) for node in nodes])
    columns += [_selected(_selector(pod, term), node_infos, sent or ()) for term in by_host]
    return list(zip(*columns, strict=True))


def _selector(pod: Pod, term: PodPreference) -> Callable[[Pod], bool]:
    labels, known = pod.attributes.labels, dict[PodAttributes, bool]()
    selector = term.selector + tuple(Requirement(key, "In", (labels[key],)) for key in term.label_keys if key in labels)

    def selects(other: Pod) -> bool:
        if (answer := known.get(other.attributes)) is None:
            answer = known[other.attributes] = matching.selects(selector, other.attributes.labels)
        return answer

    return selects


def _selected(
    selects: Callable[[Pod], bool], node_infos: Sequence[NodeInfo], sent: Iterable[SentPod]
) -> list[Hashable]:
    """For each node, the namespaces of its pods that a term selects. A node that we are unsure of is like no other."""
    arriving, unsure = dict[str, list[Pod]](), set[str]()
    for pod, nodes in (one for one in sent if selects(one.pod)):
        if len(nodes) == 1:
            arriving.setdefault(nodes[0], []).append(pod)
        else:
            unsure.update(nodes)
    keys: list[Hashable] = []
    for node_info in node_infos:
        name, found = node_info.node.name, [info for info in node_info.pods.values() if selects(info.pod)]
        if name in unsure or any(info.state == "held" or info.pod.terminating for info in found):
            keys.append(node_info)
        else:
            pods = [info.pod for info in found] + [p for p in arriving.get(name, ()) if p.uid not in node_info.pods]
            keys.append(tuple(sorted([pod.namespace for pod in pods])))
    return keys
