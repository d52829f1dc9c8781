"""Which gang one pod belongs to, and on what terms, given its declaration and its owners."""

import re
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from policy.model import gang_declarations as declarations
from policy.model.gang_declarations import Declaration, PodSet, Reference
from policy.model.gang_owners import ANY_ROLE, CLAIMS, Owner, Role
from policy.model.gangs import MAX_SIZE
from policy.model.pods import Pod
from policy.model.text import printable

_DIGITS = re.compile(r"[0-9]+")


class Owners(NamedTuple):
    """What is known of the objects in a pod's namespace."""

    find: Callable[[str, str], Owner | None]
    """By kind and name."""
    awaited: Callable[[str], bool]
    """Whether an object of this kind that we lack may yet come."""
    extended: Container[str]
    """The extended resources that DRA serves."""


class Terms(NamedTuple):
    """One member's view of its gang. A field that is zero or empty is left to the other members."""

    key: str
    name: str
    annotated_size: int = 0
    """By our annotation, which outranks `size`."""
    size: int = 0
    limit: int = 0
    """No more members exist until these have started."""
    ordered: bool = False
    """No member may be waited for, so those that exist are the gang."""
    required_topology: str = ""
    preferred_topology: str = ""
    pod_set: PodSet | None = None
    problem: str = ""
    native: bool = False
    priority: int | None = None
    one_run: bool = False
    reusable: bool = False
    """Users choose its name, so two Jobs that are each a whole gang may bear it."""
    opts_out: bool = False
    """The pod is no member, but the size that another system states counts it."""


def owners_named(declaration: Declaration) -> Iterator[tuple[str, str]]:
    """The kind and name of each owner that the pod's terms may depend on."""
    for reference in declaration.references:
        if _needs_owner(reference):
            yield reference.convention.owner, reference.name
    if declaration.controller_kind == "StatefulSet":
        yield declarations.STATEFUL_SET, declaration.controller_name


def terms_of(pod: Pod, declaration: Declaration, owners: Owners) -> Terms | None:
    """None for a pod in no gang.

    1. Find the pod's owners. If one may yet come, the pod waits for it in a gang of its own.
    2. Take the gang from the first convention that makes one, or else from the pod's controller.
    3. Whichever that was, the pod's operator or StatefulSet limits how many members can be waited for.
       If we may not read that, only our own annotation has us wait for any.
    """
    found: list[tuple[Reference, Owner | None, Role | None]] = []
    for reference in declaration.references:
        owner = _owner_of(pod, declaration, reference, owners)
        orphan = reference.convention.by_operator and not pod.attributes.controller
        if not (owner or orphan) and _needs_owner(reference) and owners.awaited(reference.convention.owner):
            kind = reference.convention.owner.partition(".")[0]
            problem = f"its {kind} {printable(reference.name)} does not exist, or has not been read yet"
            key, name = _identity(reference, None)
            return Terms(f"{key}/unread", name, problem=problem, opts_out=declaration.opts_out)
        found.append((reference, owner, owner and (owner.roles.get(reference.role) or owner.roles.get(ANY_ROLE))))

    annotated, problem = _size(declaration.size, f"the annotation {declarations.SIZE}")
    stages = next((role for reference, _, role in found if role and reference.convention.by_operator), Role(0))
    leads = declaration.first and bool(stages.first_limit)
    terms = next(filter(None, (_named(*each, declaration, annotated, owners) for each in found)), None)
    if terms:
        terms = terms._replace(limit=stages.first_limit if leads else stages.limit or _unlimited(stages))
    elif terms := _by_controller(pod, declaration):
        terms = terms._replace(limit=1 if leads else _unlimited(stages))
    else:
        return None

    operators = [owner for reference, owner, _ in found if reference.convention.by_operator]
    ordered, order_known = False, all(operators)
    if declaration.controller_kind == "StatefulSet" and not operators:
        stateful_set = owners.find(declarations.STATEFUL_SET, declaration.controller_name)
        ordered = bool(stateful_set and stateful_set.ordered)
        order_known = bool(stateful_set) or owners.awaited(declarations.STATEFUL_SET)
    return terms._replace(
        annotated_size=0 if terms.native or declaration.opts_out else annotated,
        ordered=ordered or not (order_known or annotated or terms.native),
        required_topology=terms.required_topology or declaration.required_topology,
        preferred_topology=declaration.preferred_topology,
        pod_set=declaration.pod_set,
        problem=problem or terms.problem,
        opts_out=declaration.opts_out,
    )


def _unlimited(stages: Role) -> int:
    """A follower lifts the limit that its leader set."""
    return MAX_SIZE if stages.first_limit else 0


def _needs_owner(reference: Reference) -> bool:
    return bool(reference.convention.owner) and (reference.convention.by_operator or reference.size is None)


def _owner_of(pod: Pod, declaration: Declaration, reference: Reference, owners: Owners) -> Owner | None:
    """An earlier object of the same name is not it."""
    kind = reference.convention.owner
    owner = owners.find(kind, reference.name) if _needs_owner(reference) else None
    uid = pod.attributes.controller if kind.partition(".")[0] == declaration.controller_kind else reference.owner_uid
    return owner if owner and (not owner.uid or uid in ("", owner.uid, owner.name)) else None


def _identity(reference: Reference, owner: Owner | None) -> tuple[str, str]:
    """The gang's key, and what people call it."""
    convention = reference.convention
    key = "/".join((convention.owner or convention.name, reference.name, reference.replica, reference.run))
    name = "-".join(filter(None, (reference.name, reference.replica)))
    return key, printable(f"{(owner and owner.noun) or convention.noun}/{name}")


def _named(
    reference: Reference,
    owner: Owner | None,
    role: Role | None,
    declaration: Declaration,
    annotated: int,
    owners: Owners,
) -> Terms | None:
    """The gang that one convention makes, if it makes any."""
    convention = reference.convention
    if convention.by_operator:
        claims = role and any(name == CLAIMS or name in owners.extended for name in role.devices)
        within_one_job = convention.owner == declarations.JOB_SET and not (role and annotated > role.per_job)
        if not claims and (declaration.size is None or within_one_job):
            return None
    elif not role and reference.size is None and convention is not declarations.OURS:
        return None
    stated = str(role.size) if role and reference.size is None else reference.size
    size, problem = _size(stated, "its size")
    key, name = _identity(reference, owner)
    return Terms(
        f"{key}/{role.after}" if role and role.after else key,
        name,
        size=size,
        required_topology=owner.required_topology if owner else "",
        problem="" if annotated and convention is not declarations.NATIVE else problem,
        native=convention is declarations.NATIVE,
        priority=owner.priority if owner else None,
        one_run=convention.one_run,
        reusable=not (convention.by_operator or convention.one_run or convention is declarations.NATIVE),
    )


def _by_controller(pod: Pod, declaration: Declaration) -> Terms | None:
    """With a topology and no size, a controller's pods start one by one, in one domain."""
    topology = declaration.required_topology or declaration.preferred_topology
    if declaration.opts_out or (declaration.size is None and not topology):
        return None
    if not pod.attributes.controller:
        problem = (
            f"the pod has neither a controller nor the label {declarations.LABEL}, so it can have no other members"
        )
        return Terms(f"pod/{pod.uid}", f"pod/{pod.name}", size=1, problem=problem if declaration.size else "")
    name = printable(f"{declaration.controller_kind.lower()}/{declaration.controller_name}")
    return Terms(f"{name}/{pod.attributes.controller}", name, size=1)


def _size(text: str | None, subject: str) -> tuple[int, str]:
    """The size, or else 0 and what is wrong with it."""
    if text is None:
        return 0, ""
    if not _DIGITS.fullmatch(text) or not int(text):
        return 0, f'{subject} is "{printable(text):.40}", which is not a positive integer'
    if int(text) > MAX_SIZE:
        return 0, f"{subject} is {text:.40}, and a gang can have at most {MAX_SIZE:,} members"
    return int(text), ""
