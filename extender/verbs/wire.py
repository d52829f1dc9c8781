"""The scheduler's requests, parsed and checked. Anything amiss is a `Malformed`."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from policy.model import fields, nodes, pods
from policy.model.fields import Json, Malformed
from policy.model.nodes import Node
from policy.model.pods import Pod

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,252}")
_MAX_KEPT_BYTES = 2**18
_MAX_FULL_REPLY = 100
_KEYS = {
    key.lower(): key
    for key in (
        *("Pod", "Nodes", "NodeNames", "NodeNameToVictims", "NodeNameToMetaVictims"),
        *("PodName", "PodNamespace", "PodUID", "Node"),
    )
}
_parse_pod = fields.shared(2)(pods.parse_pod)
"""Prioritize is sent the pod that filter has just been sent."""


class ExtenderArgs(NamedTuple):
    """The arguments of filter and prioritize."""

    pod: Pod
    names: list[str]
    whole: list[Json] | None
    """The nodes themselves, when the extender is not configured as `nodeCacheCapable`."""

    def node(self, index: int) -> Node | None:
        return nodes.parse_node(self.whole[index]) if self.whole else None


class Binding(NamedTuple):
    namespace: str
    name: str
    uid: str
    node: str


class Victims(NamedTuple):
    uids: list[str]
    violations: int


class Preemption(NamedTuple):
    pod: Pod
    victims: dict[str, Victims]


def parse_args(body: bytes) -> ExtenderArgs:
    return (_parse_args if len(body) > _MAX_KEPT_BYTES else _parse_last_args)(body)


def _parse_args(body: bytes) -> ExtenderArgs:
    envelope = _envelope(body)
    pod = _pod(envelope)
    if envelope.get("NodeNames") is not None:
        names = fields.sequence(envelope, "NodeNames")
        try:
            "".join(names)  # The quickest way to check every element.
        except TypeError as error:
            raise Malformed(f"NodeNames: expected a list of strings ({error})") from None
        return ExtenderArgs(pod, names, None)
    if envelope.get("Nodes") is None:
        raise Malformed("NodeNames or Nodes: one is required")
    whole = fields.sections(fields.section(envelope, "Nodes"), "items")
    return ExtenderArgs(pod, [fields.required(fields.section(node, "metadata"), "name") for node in whole], whole)


_parse_last_args = lru_cache(1)(_parse_args)
"""When filter has passed every node, prioritize is sent the very same bytes."""


def parse_binding(body: bytes) -> Binding:
    envelope = _envelope(body)
    return Binding(*(_name(envelope, key) for key in ("PodNamespace", "PodName", "PodUID", "Node")))


def parse_preemption(body: bytes) -> Preemption:
    envelope = _envelope(body)
    found = {}
    offered = fields.section(envelope, "NodeNameToMetaVictims") or fields.section(envelope, "NodeNameToVictims")
    for node in offered:
        victims = fields.section(offered, node)
        uids = [
            fields.text(pod, "UID") or fields.required(fields.section(pod, "metadata"), "uid")
            for pod in fields.sections(victims, "Pods")
        ]
        found[node] = Victims(uids, fields.integer(victims, "NumPDBViolations"))
    return Preemption(_pod(envelope), found)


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


def preempt_reply(victims: dict[str, Victims]) -> Json:
    return {
        "NodeNameToMetaVictims": {
            node: {"Pods": [{"UID": uid} for uid in uids], "NumPDBViolations": violations}
            for node, (uids, violations) in victims.items()
        }
    }


def _envelope(body: bytes) -> Json:
    """Go matches these keys without regard to case."""
    try:
        envelope: Any = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Malformed(f"the body is not valid JSON: {error}") from None
    if not isinstance(envelope, dict):
        raise fields.unexpected("the body", "an object", envelope)
    return {_KEYS[key.lower()]: value for key, value in envelope.items() if key.lower() in _KEYS}


def _pod(envelope: Json) -> Pod:
    if not (raw := fields.section(envelope, "Pod")):
        raise Malformed("Pod: is required")
    try:
        return _parse_pod(raw)
    except Malformed as error:
        raise Malformed(f"Pod: {error}") from None


def _name(envelope: Json, key: str) -> str:
    value = envelope.get(key)
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise fields.unexpected(key, "a Kubernetes name", value)
    return value
