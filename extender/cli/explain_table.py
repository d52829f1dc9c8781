"""Prints `explain`'s report for people."""

from collections import Counter
from collections.abc import Hashable

from extender.analysis import inquiry
from extender.analysis.explanation import takes_the_pod
from extender.cli import output
from extender.cli.output import Cell
from policy.model.fields import Json

_HOLDERS_SHOWN = 5
_MAX_UNGROUPED = 10
_RULED_OUT = "the pod's selector, affinity or tolerations rule this node out"


def show(report: Json, wide: bool) -> None:
    reports = report.get("templates") or [report]
    for index, one in enumerate(reports):
        if index:
            output.note()
        if one.get("template"):
            output.note(f"Template {one['template']}:")
        if one["refusal"]:
            _show_refusal(one)
        elif one["room"] is None:
            _show_namespace(one)
        else:
            _show_nodes(one, wide)
    if report["gang"]:
        _show_gang(report["gang"], wide)
    if not report["live"]:
        output.note("Judged from the files alone. Add --kubeconfig or --context to lay them over a cluster.")
    if unchecked := dict.fromkeys(item for one in reports for item in one["notChecked"]):
        output.note(f"With no dry run, these were not checked: {'; '.join(unchecked)}.")


def _show_gang(gang: Json, wide: bool) -> None:
    output.note()
    state = "can start now" if gang["canStart"] else f"cannot start now: {gang['cause']}"
    output.say(f"Gang {gang['name']} of {gang['size']} {state}.")
    if placements := gang["placements"]:
        shown = placements if wide else placements[:_MAX_UNGROUPED]
        output.print_table(
            ("MEMBER", "NODE", "DEVICES"), [(p["pod"], p["node"], str(len(p["devices"]))) for p in shown]
        )
        if len(shown) < len(placements):
            output.note(f"And {len(placements) - len(shown)} more, which -o wide lists.")
    for key, verb in (("victims", "Preemption would evict"), ("terminating", "Room is coming from")):
        if gang[key]:
            output.say(f"{verb} {len(gang[key])} pods: {', '.join(gang[key]) if wide else output.some(gang[key])}.")
    for line in _moves(gang["moves"]):
        output.say(line)


def _moves(moves: list[Json]) -> list[str]:
    each = ", ".join("{pod} from {from} to {to}".format(**move) for move in moves)
    return [f"Consolidation could make room, by moving {each}."] if moves else []


def _show_refusal(report: Json) -> None:
    output.say(f"Pod {report['pod']} cannot start: {report['refusal']}.")
    if nodes := report["nodes"]:
        output.say(f"But for that, {sum(map(takes_the_pod, nodes))} of {len(nodes)} nodes would take it.")


def _show_nodes(report: Json, wide: bool) -> None:
    if report.get("waiting"):
        output.note(f"Pod {report['pod']} is pending. {report['waiting']['message']}")
    nodes = report["nodes"]
    eligible = [node for node in nodes if node["eligible"]]
    others = f" It may not use {len(nodes) - len(eligible)} more." if len(eligible) < len(nodes) else ""
    output.note(f"Pod {report['pod']} fits {sum(map(takes_the_pod, nodes))} of {len(eligible)} nodes.{others}")
    if nodes:
        output.note()
        groups = [[node] for node in nodes] if wide or len(nodes) <= _MAX_UNGROUPED else _grouped(nodes)
        output.print_table(("NODE", "FITS", "NEEDS", "WHY"), map(_row, groups))
    output.note()
    for line in _conclusions(report, eligible):
        output.note(line)


def _conclusions(report: Json, eligible: list[Json]) -> list[str]:
    lines = []
    if report["room"]:
        limits = f" Then: {_counted(report['roomLimits'])}." if report["roomComplete"] else ""
        lines.append(f"There is room for {'' if limits else 'at least '}{report['room']} such pods.{limits}")
    elif report["preemptionNode"]:
        victims = next(n for n in eligible if n["name"] == report["preemptionNode"])["preemption"]["victims"]
        evicts = f" It would evict {', '.join(victims)}." if victims else ""
        lines.append(f"Preemption would choose node {report['preemptionNode']}.{evicts}")
    elif eligible:
        lines.append(f"Preemption would not help: {_counted(Counter(n['noPreemption'] for n in eligible))}.")
    lines += [] if report.get("gang") else _moves(report["moves"])
    if held := report["heldNodes"]:
        kept_out = f" That keeps out {output.some(held['keepsOut'])}." if held["keepsOut"] else ""
        lines.append(f"Whole nodes are held for it: {output.some(held['nodes'])}.{kept_out}")
    lines += [f"The scheduler may disagree: {bug}" for bug in report["knownBugs"]]
    if report["forbidden"]:
        lines.append(
            f"You may not list these across the cluster, so some were not seen: {', '.join(report['forbidden'])}."
        )
    return lines + ([f"Not checked: {'; '.join(report['notModelled'])}."] if report["notModelled"] else [])


def _counted(causes: dict[str, int]) -> str:
    return "; ".join(output.with_node_counts(causes))


def _grouped(nodes: list[Json]) -> list[list[Json]]:
    groups: dict[Hashable, list[Json]] = {}
    for node in nodes:
        verdict = (
            node["cause"],
            (node["shortage"] or {}).get("cause"),
            node["excludedBy"],
            node["uncertain"],
            bool(node["preemption"]),
            *node["requests"].items(),
        )
        groups.setdefault(verdict if node["eligible"] else None, []).append(node)
    return sorted(
        groups.values(), key=lambda group: (not group[0]["eligible"], not takes_the_pod(group[0]), -len(group))
    )


def _row(group: list[Json]) -> tuple[Cell, ...]:
    first, details = group[0], _details(group[0])
    if len(group) > 1 and details:
        details = [f"on {first['name']}: {details[0]}", *details[1:]] if first["eligible"] else [_RULED_OUT]
    fits = "yes" if takes_the_pod(first) else "no"
    return output.some([node["name"] for node in group]), fits, output.pairs(first["requests"]), details


def _show_namespace(report: Json) -> None:
    state = f"is bound to node {report['boundTo']}" if report["boundTo"] else "has no node"
    output.say(f"Pod {report['pod']} {state}. It needs {', '.join(output.pairs(report['requests'])) or 'no requests'}.")
    if report.get("waiting") and not report["scheduler"]:
        output.say(report["waiting"]["message"])
    if report["scheduler"]:
        output.say(f"The scheduler says: {report['scheduler']}")
    for name, devices in report["claims"].items():
        output.say(
            f"Claim {name}: {'it does not exist yet' if devices is None else ', '.join(devices) or 'not allocated'}"
        )
    for line in report["quota"]:
        output.say(_quota(line) + (", so it is exceeded" if line["exceeded"] else ""))
    output.say(f"No node was judged, as you may not list {', '.join(report['forbidden'])} across the cluster.")


def _quota(line: Json) -> str:
    return "quota {name}, {resource}: needs {needs}, {used} of {hard} used".format(**line)


def _details(node: Json) -> list[str]:
    lines = [node["message"]] if node["message"] else []
    if not node["eligible"]:
        lines.append(_RULED_OUT)
    elif node["excludedBy"]:
        lines.append(inquiry.exclusion(node["excludedBy"]))
    if node["uncertain"]:
        lines.append(f"the pick is uncertain: {node['uncertain']}")
    by_pool: dict[str, list[str]] = {}
    shares = Counter((f"{device['driver']}/{device['pool']}", device["device"]) for device in node["devices"])
    for (pool, name), count in shares.items():
        by_pool.setdefault(pool, []).append(name if count == 1 else f"{name} ({count} shares)")
    lines += [f"devices of {pool}: {', '.join(names)}" for pool, names in by_pool.items()]
    resource = node["resource"]
    holders = ["{holder} holds {devices}".format(**holder) for holder in (node["shortage"] or {}).get("holders", ())]
    for holder in (holder for holder in node["holders"] if resource in holder["requests"]):
        claimed = f" ({holder['claimed'][resource]} claimed)" if resource in holder["claimed"] else ""
        state = "" if holder["state"] == "bound" else f", {holder['state']}"
        holders.append(f"{holder['pod']} holds {holder['requests'][resource]}{claimed}{state}")
    lines += holders[:_HOLDERS_SHOWN]
    if len(holders) > _HOLDERS_SHOWN:
        lines.append(f"and {len(holders) - _HOLDERS_SHOWN} more pods, which -o json lists")
    lines += [_quota(q) for q in node["quota"] if not q["exceeded"]]
    for key, verb in (("victims", "preemption would evict"), ("terminating", "room is coming from")):
        if node["preemption"] and node["preemption"][key]:
            lines.append(f"{verb} {', '.join(node['preemption'][key])}")
    return lines
