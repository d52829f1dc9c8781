"""Random slices and claims go to the stock scheduler, and our forecast must name what it allocates.

`pytest -s` prints the agreement rate. FORECAST_PUZZLES sets the number of nodes, each of which gets three pods.
"""

import asyncio
import os
from collections import Counter

import pytest

from extender.cli.snapshot import Source
from extender.sandbox.client import failure, results, until
from policy.devices.forecast import Forecaster
from policy.model import kinds
from policy.model.requests import parse_spec
from policy.placement.evaluator import never
from tests.support.puzzles import DEVICE_CLASS, FEATURES, Puzzle
from tests.support.world import MINOR

PUZZLES = int(os.environ.get("FORECAST_PUZZLES", "200"))


def forecast(cluster, puzzle, claims):
    forecaster = Forecaster([parse_spec(claim["spec"]) for claim in claims], cluster.classes.items, MINOR, never)
    found = forecaster.search(cluster.ledger.rooms[puzzle.node].scene)
    picks = [
        [[(g.pick.request, g.pick.device.name) for g in claim] for claim in solution] for solution in found.solutions
    ]
    return picks or [None], found.open


@pytest.mark.gates("beta")
@pytest.mark.timeout(3600)
async def test_the_forecast_names_the_devices_that_the_scheduler_allocates(own_world):
    world = own_world
    puzzles = [Puzzle(seed, MINOR) for seed in range(PUZZLES)]
    admin = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    await world.api.patch("/api/v1/namespaces/team", admin)
    await world.create_all([DEVICE_CLASS, *(obj for puzzle in puzzles for obj in puzzle.setting)])
    scheduler = world.start_scheduler("stock", extenders=[])
    outcomes, exercised, unexplained = Counter(), set(), []
    for turn in range(3):
        cluster = (await asyncio.to_thread(Source(kubeconfig=str(world.sandbox.kubeconfig)).load)).cluster
        await world.create_all(claim for puzzle in puzzles for claim in puzzle.pods[turn][1])
        await asyncio.sleep(1)
        await world.create_all(puzzle.pods[turn][0] for puzzle in puzzles)

        async def decided():
            assert scheduler.child.poll() is None, scheduler.log.read_text()[-8000:]
            pods = await world.pods()
            return all(pod["spec"].get("nodeName") or failure(pod) for pod in pods) and pods

        pods = {pod["metadata"]["name"]: pod for pod in await until(decided, "every pod to be tried", 900)}
        allocated = {claim["metadata"]["name"]: results(claim) for claim in await world.all(kinds.CLAIM)}
        for puzzle in puzzles:
            wanted, claims = puzzle.pods[turn]
            pod = pods[wanted["metadata"]["name"]]
            actual = [[(r["request"], r["device"]) for r in allocated[c["metadata"]["name"]]] for c in claims]
            if not pod["spec"].get("nodeName"):
                actual = None
                await world.delete(pod)
            foreseen, is_open = forecast(cluster, puzzle, claims)
            if is_open:
                outcomes["past the bound"] += 1
            elif actual in foreseen:
                outcomes[
                    "one of several foreseen" if len(foreseen) > 1 else "same devices" if actual else "no devices"
                ] += 1
                exercised |= puzzle.features if actual else set()
            elif cause := puzzle.known_bug(actual):
                outcomes[cause] += 1
            else:
                unexplained.append(
                    (pod["metadata"]["name"], sorted(puzzle.features), foreseen, actual, failure(pod)[:80])
                )
    print(
        f"{3 * PUZZLES} pods on 1.{MINOR}:", *(f"{count:5} {name}" for name, count in outcomes.most_common()), sep="\n"
    )
    print(*unexplained, sep="\n")
    assert not unexplained
    assert exercised == set(FEATURES)
    assert outcomes["same devices"] > PUZZLES
