"""A program written against a release keeps working."""

import ast
import importlib
import inspect
import json
import subprocess
import sys
import textwrap
from dataclasses import replace
from functools import cache

import pytest

from extender.kube.discovery import Discovery
from policy.compat import table
from tests.support.builders import DATA
from tests.support.chart import ROOT
from tests.support.public_api import instance_attributes
from tests.support.simulation import Simulation

RELEASES = ["caf45bc", "adb2bf6"]


def has_field(owner, name):
    ours = [base for base in owner.__mro__ if base.__module__.startswith(("extender", "policy"))]
    assigned = instance_attributes(ast.parse("".join(textwrap.dedent(inspect.getsource(base)) for base in ours)))
    return name in (*assigned, *getattr(owner, "__annotations__", ()))


def check_arguments(function, released):
    """Each keeps its place, and can be given by its former keyword."""
    inner = function
    if inspect.isclass(function):
        inner = function.__new__ if issubclass(function, tuple) else function.__init__
    renamed = getattr(inner, "former_keywords", {})
    signature = inspect.signature(inner)
    parameters = [name for name in signature.parameters if name not in ("self", "cls") and not name.startswith("_")]
    released = [name for name in released if not name.startswith("_")]
    today = [renamed.get(name.lstrip("*"), name.lstrip("*")) for name in released]
    positional = sum(not name.startswith("*") for name in released)
    assert parameters[:positional] == today[:positional]
    assert set(today) <= set(parameters)
    added = [signature.parameters[name] for name in parameters if name not in today]
    assert all(p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in added)


@cache
def instances():
    sim = Simulation()
    return sim.pending, sim.pending.nominated, sim.context, sim.context.in_flight, Discovery(sim)


def check(qualified, arguments):
    module, _, name = qualified.partition(":")
    found = importlib.import_module(module)
    top, _, member = name.partition(".")
    found = getattr(found, top) if top else found
    if member:
        target = table.MEMBERS.get(f"{found.__module__}:{found.__name__}", {}).get(member, member)
        if ":" in target or "." in target:  # It is computed from an instance.
            value = getattr(next(made for made in instances() if isinstance(made, found)), member)
            if arguments is not None:
                check_arguments(value, arguments)
            return
        assert hasattr(found, target) or has_field(found, target)
        assert target == member or hasattr(found, member)
        found = getattr(found, target, None)
    if arguments:
        check_arguments(found, arguments)


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_name_imports_and_takes_its_arguments(release):
    broken = {}
    for qualified, arguments in json.loads((DATA / "released" / f"{release}.json").read_text()).items():
        try:
            check(qualified, arguments)
        except (AssertionError, AttributeError, ImportError) as error:
            broken[qualified] = str(error)
    assert broken == {}


def test_former_keywords_and_members_reach_the_same_objects():
    from policy.devices.search import Scene
    from policy.placement.room import Room, Scoring

    from policy.model.nodes import Node

    room = Room(Node("n1", {}, {}, ()), {}, Scoring(), scene=Scene(shelves=()), stamp=3)
    room.spare = 2
    assert (replace(room, stamp=4).generation, room.base_score, room.scene._replace(shelves=(1,)).slice_infos) == (
        4,
        2,
        (1,),
    )


async def test_the_desk_and_its_controllers_still_wake_and_preempt():
    from extender.controllers.nominating import Nominator
    from extender.controllers.preemption import Preemptor

    sim = Simulation()
    sim.add_node("n1")
    sim.add_running("low", "n1", 4)
    sim.add_pending("high", 4, priority=9)
    await sim.attempt("high", "n1")
    context = sim.context
    desk, pod, rooms = context.desk, sim.cache.pods.items["high"], list(sim.cache.ledger.rooms.values())
    verdict = desk.judge(pod, desk.claims_of(pod), thorough=True).verdict(
        desk.as_seen_by(pod, rooms=rooms)[0], desk.deadline()
    )
    assert (verdict.reason, desk.planner(pod, [], doomed=["low"]).plan(room=rooms[0]).victims) == ("Insufficient", ())

    sim.now, waiter = 1, desk.waiting.waiters["high"]
    nominator = Nominator(sim, desk, context.metrics)
    await Preemptor(sim, desk, context.gate, nominator, context.events, context.metrics).attempt(
        waiter, pod, [], ["n1"]
    )
    assert (waiter.offered, desk.plan_of(pod), list(desk.doomed)) == (("n1",), ("n1", ("low",)), ["low"])
    desk.hold(pod, [])
    assert desk.holds.of("high") == {}


CORRECTED = {
    "test_forecast_rules.py::test_the_pick[all-passes-over-a-full-shared-device]": "in 1.37 `All` fails on it",
    "test_forecast_rules.py::test_an_uncertain_pick_passes_if_any_possible_one_fits": "we evaluate `sets`",
    "test_selectors.py::test_what_we_cannot_or_will_not_evaluate_is_uncertain_and_never_no[0]": "we evaluate `sets`",
    "test_accounting.py::test_a_real_drivers_pod_costs_what_its_sample_says[nvidia-gpu-trainer": "made anew, the pod "
    "would not get its tainted GPU",
}
"""Tests of the first release that expect a wrong result, and why it is wrong."""
CORRECTED_IN_BOTH = {
    "test_device_health.py::test_taint_rules[None-NoSchedule-None]": "the scheduler applies a rule with no selector",
    "test_forecast_rules.py::test_past_the_bound_the_node_passes": "no device matches, which needs no search",
    "test_mirroring.py::test_a_pod_is_mirrored_or_left_and_is_routed_either_way[its-own-pod-level-values]": (
        "they cover its claims, so the warning was false"
    ),
}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.long
def test_the_releases_own_unit_tests_pass(release, tmp_path):
    parts = ["tests", "docs", "manifests", "pyproject.toml"]
    archive = subprocess.run(["git", "archive", release, *parts], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the commit {release} is not in this checkout")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    patches_a_private_name = "--ignore=tests/unit/test_convoy.py"
    argv = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "tests/unit", patches_a_private_name]
    argv += [f"--deselect=tests/unit/{test}" for test in CORRECTED if release == "caf45bc"]
    argv += [f"--deselect=tests/unit/{test}" for test in CORRECTED_IN_BOTH]
    argv += ["-k", "not releases_own_unit_tests"]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


def test_the_program_itself_runs_without_the_former_names():
    script = """
import atexit, sys
from extender.cli.program import run
atexit.register(lambda: print(hasattr(sys.modules["extender.verbs.wire"], "parse_offer")))
sys.argv = ["dra-extender", "serve", "--help"]
run()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\nFalse\n")
