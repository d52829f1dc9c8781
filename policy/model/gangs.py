"""Gangs: pods that start together, and are preempted together."""

from typing import NamedTuple

from policy.model.pods import Pod

MAX_SIZE = 4095

GangKey = tuple[str, str]
"""The namespace, and a name that no other gang in it has."""


class Gang(NamedTuple):
    """A gang as it is now."""

    key: GangKey
    name: str
    """What people call it, as in `job/train`."""
    size: int
    """So many members must start together. It leaves out those that are made only after these have started."""
    members: tuple[Pod, ...]
    """Bound and unbound, by name. None has finished or is terminating."""
    succeeded: int = 0
    """How many Succeeded members count towards the size."""
    required_topology: str = ""
    preferred_topology: str = ""
    outside_topology: frozenset[str] = frozenset()
    """The UIDs of the members that the topology does not bind, such as a launcher."""
    problem: str = ""
    """Why the declaration cannot be followed. The members then wait."""
    native: bool = False
    """It is one of Kubernetes' own PodGroups, which the scheduler places in one cycle."""
    priority: int | None = None
    """A PodGroup's own, which stands for that of its members."""
