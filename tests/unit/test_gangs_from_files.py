"""Commands recognise from files the gangs that the extender would."""

import pytest
import yaml

from extender.cli.snapshot import Source
from tests.support.gangs import member, pod_group
from tests.unit.test_gang_recognition import DECLARED, GROUPED, Cache


@pytest.mark.parametrize("raws", [raws for raws, _ in DECLARED.values()], ids=DECLARED)
def test_files_give_the_same_gangs(offline, raws):
    def described(gangs):
        return sorted((gang.name, gang.size, [pod.name for pod in gang.members], gang.succeeded) for gang in gangs)

    path = offline.write(yaml.safe_dump_all(raws).replace("\n", "\r\n").encode("utf-8-sig"), "objects.yaml")
    assert described(Source([path]).load().cluster.gangs) == described(Cache(*raws).gangs)


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [({"kind": "podgroup"}, [3]), ({"apiVersion": None}, [3]), ({"apiVersion": "other.io/v1"}, [])],
)
def test_a_podgroup_as_it_may_be_typed(offline, changes, sizes):
    path = offline.write([pod_group("g", 3) | changes, member("p", **GROUPED)])
    assert [gang.size for gang in Source([path]).load().cluster.gangs] == sizes
