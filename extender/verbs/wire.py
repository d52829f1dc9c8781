"""The scheduler's requests, parsed and checked. Anything amiss is a `Malformed`."""

import re
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from policy.model import fields, nodes, pods
from policy.model.fields import Json, Malformed
from policy.model.nodes import Node
from policy.model.pods import Pod
from policy.planning.delegation import Proposal

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,252}")
_MAX_FULL_REPLY = 100
MAX_ITEMS = 100_000
"""Nodes, or nodes and victims, in one request."""
_MAX_PREVIEW_VALUES = 400_000
_VALUES_PER_NODE = 20
KEYS = {
    key.lower(): key
    for key in (
        *("Pod", "Nodes", "NodeNames", "NodeNameToVictims", "NodeNameToMetaVictims"),
        *("PodName", "PodNamespace", "PodUID", "Node"),
    )
}


class TooLarge(Malformed):
    """A request that passes one of our limits."""


class BadNode(Malformed):
    """A whole node in a request that cannot be parsed. That shows only once a verb needs the node."""


class LargeBody(NamedTuple):
    """A request that `bodies` has read piece by piece."""

    envelope: Json
    size: int


class EncodedNode(dict[str, Any]):
    """A whole node of which only the name has been parsed."""

    __slots__ = ("encoded",)

    def __init__(self, name: str, encoded: bytes) -> None:
        super().__init__(metadata={"name": name})
        self.encoded = encoded


class ExtenderArgs(NamedTuple):
    """The arguments of filter and prioritize."""

    pod: Pod
    names: list[str]
    whole: list[Json] | None
    """The nodes themselves, when the extender is not configured as `nodeCacheCapable`."""
    size: int = 0
    """Of the request, in bytes."""

    def node(self, index: int) -> Node | None:
        raw = self.whole[index] if self.whole else None
        if raw is None:
            return None
        try:
            return nodes.parse_node(decode(raw.encoded) if isinstance(raw, EncodedNode) else raw)
        except Malformed as error:
            raise BadNode(str(error)) from None

    def nodes_other_than(self, known: Container[str]) -> Iterator[Node]:
        """As many as a large cluster would have, and no more. The rest have to wait for the watch."""
        values = 0
        for index, name in enumerate(self.names):
            if values < _MAX_PREVIEW_VALUES and name not in known and (node := self.node(index)):
                values += _VALUES_PER_NODE + len(node.labels) + len(node.allocatable) + len(node.taints)
                yield node


class Binding(NamedTuple):
    """The arguments of bind."""

    namespace: str
    name: str
    uid: str
    node: str


class Preemption(NamedTuple):
    """The arguments of preempt: the preemptor, and the scheduler's victims by node."""

    pod: Pod
    victims: dict[str, Proposal]


def parse_args(body: bytes | LargeBody) -> ExtenderArgs:
    """If filter passed every node, prioritize gets the same bytes. Parsing them once saves 5% of our processor time."""
    return _parse_last(body) if isinstance(body, bytes) else _parse_args(body)


def _parse_args(body: bytes | LargeBody) -> ExtenderArgs:
    envelope = _envelope(body)
    pod, size = _pod(envelope), len(body) if isinstance(body, bytes) else body.size
    if envelope.get("NodeNames") is not None:
        names = fields.sequence(envelope, "NodeNames")
        if not set(map(type, names)) <= {str}:
            raise Malformed("NodeNames: expected a list of strings")
        check_count(len(names))
        return ExtenderArgs(pod, names, None, size)
    if envelope.get("Nodes") is None:
        raise Malformed("NodeNames or Nodes: one is required")
    listed = fields.section(envelope, "Nodes")
    whole = fields.sections(listed, "items") if isinstance(body, bytes) else fields.sequence(listed, "items")
    return ExtenderArgs(pod, [fields.required(fields.section(node, "metadata"), "name") for node in whole], whole, size)


_parse_last = lru_cache(1)(_parse_args)


def parse_binding(body: bytes | LargeBody) -> Binding:
    envelope = _envelope(body)
    return Binding(*(checked_name(envelope, key) for key in ("PodNamespace", "PodName", "PodUID", "Node")))


def parse_preemption(body: bytes | LargeBody) -> Preemption:
    envelope = _envelope(body)
    offered = fields.section(envelope, "NodeNameToMetaVictims") or fields.section(envelope, "NodeNameToVictims")
    found = {node: parse_victims(fields.section(offered, node)) for node in offered}
    return Preemption(_pod(envelope), found)


def parse_victims(raw: Json) -> Proposal:
    uids = [
        fields.text(pod, "UID") or fields.required(fields.section(pod, "metadata"), "uid")
        for pod in fields.sections(raw, "Pods")
    ]
    return Proposal(uids, fields.integer(raw, "NumPDBViolations"))


def filter_reply(args: ExtenderArgs, passed: list[str], **failures: dict[str, str]) -> Json:
    reply: Json = {"FailedNodes": {}, "FailedAndUnresolvableNodes": {}, "Error": "", **failures}
    if args.whole is None:
        return reply | {"NodeNames": passed}
    wanted = set(passed)
    return reply | {"Nodes": {"items": [n for name, n in zip(args.names, args.whole, strict=True) if name in wanted]}}


def prioritize_reply(names: list[str], scores: list[int]) -> list[Json]:
    """Only differences rank nodes, and one that is left out scores 0. So a long reply counts from its lowest."""
    pairs = zip(names, scores, strict=True)
    if len(names) <= _MAX_FULL_REPLY:
        return [{"Host": name, "Score": score} for name, score in pairs]
    lowest = min(scores)
    return [{"Host": name, "Score": score - lowest} for name, score in pairs if score > lowest]


def preempt_reply(victims: dict[str, Proposal]) -> Json:
    return {
        "NodeNameToMetaVictims": {
            node: {"Pods": [{"UID": uid} for uid in uids], "NumPDBViolations": violations}
            for node, (uids, violations) in victims.items()
        }
    }


def check_count(items: int) -> None:
    if items > MAX_ITEMS:
        raise TooLarge(f"the body lists more than the limit of {MAX_ITEMS:,} nodes or victims")


def decode(encoded: bytes) -> Any:
    try:
        return orjson.loads(encoded)
    except orjson.JSONDecodeError as error:
        raise Malformed(f"the body is not valid JSON: {error}") from None


def _envelope(body: bytes | LargeBody) -> Json:
    """Go matches these keys without regard to case."""
    envelope = body.envelope if isinstance(body, LargeBody) else decode(body)
    if not isinstance(envelope, dict):
        raise fields.unexpected("the body", "an object", envelope)
    return {known: value for key, value in envelope.items() if (known := KEYS.get(key.lower()))}


def _pod(envelope: Json) -> Pod:
    if not (raw := fields.section(envelope, "Pod")):
        raise Malformed("Pod: is required")
    try:
        return pods.parse_pod(raw)
    except (Malformed, RecursionError) as error:
        raise Malformed(f"Pod: {error}") from None


def checked_name(envelope: Json, key: str) -> str:
    value = envelope.get(key)
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise fields.unexpected(key, "a Kubernetes name", value)
    return value
