"""Random slices and claims go to the stock scheduler, and our forecast must name what it allocates.

`pytest -s` prints the agreement rate. FORECAST_CASES sets the number of nodes, each of which gets three pods.
"""

import asyncio
import os
from collections import Counter

import pytest

from extender.cli.snapshot import Source
from extender.sandbox import objects
from extender.sandbox.client import failure, results, until
from policy.devices.forecast import Forecaster
from policy.model import kinds
from policy.model.requests import parse_spec
from policy.placement.evaluator import never
from tests.support.allocation_cases import DEVICE_CLASS, FEATURES, AllocationCase
from tests.support.cel_cases import FAILING, TRUE
from tests.support.cluster import LABEL
from tests.support.sandbox import MINOR

CASES = int(os.environ.get("FORECAST_CASES", "200"))


def forecast(cache, case, claims):
    forecaster = Forecaster([parse_spec(claim["spec"]) for claim in claims], cache.classes.items, MINOR, never)
    found = forecaster.search(cache.ledger.node_infos[case.node].node_devices)
    picks = [
        [[(g.result.request, g.result.device.name) for g in claim] for claim in solution]
        for solution in found.solutions
    ]
    return picks or [None], found.open


@pytest.mark.gates("beta")
@pytest.mark.timeout(3600)
@pytest.mark.long
async def test_the_forecast_names_the_devices_that_the_scheduler_allocates(own_cluster):
    cluster = own_cluster
    cases = [AllocationCase(seed, MINOR) for seed in range(CASES)]
    admin = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    await cluster.api.patch("/api/v1/namespaces/team", admin)
    await cluster.create_all([DEVICE_CLASS, *(obj for case in cases for obj in case.setting)])
    scheduler = cluster.start_scheduler("stock", extenders=[])
    outcomes, exercised, unexplained = Counter(), set(), []
    for turn in range(3):
        cache = (await asyncio.to_thread(Source(kubeconfig=str(cluster.sandbox.kubeconfig)).load)).cluster
        await cluster.create_all(claim for case in cases for claim in case.pods[turn][1])
        await asyncio.sleep(1)
        await cluster.create_all(case.pods[turn][0] for case in cases)

        async def decided():
            assert scheduler.child.poll() is None, scheduler.log.read_text()[-8000:]
            pods = await cluster.pods()
            return all(pod["spec"].get("nodeName") or failure(pod) for pod in pods) and pods

        pods = {pod["metadata"]["name"]: pod for pod in await until(decided, "every pod to be tried", 900)}
        allocated = {claim["metadata"]["name"]: results(claim) for claim in await cluster.all(kinds.CLAIM)}
        for case in cases:
            wanted, claims = case.pods[turn]
            pod = pods[wanted["metadata"]["name"]]
            actual = [[(r["request"], r["device"]) for r in allocated[c["metadata"]["name"]]] for c in claims]
            if not pod["spec"].get("nodeName"):
                actual = None
                await cluster.delete(pod)
            foreseen, is_open = forecast(cache, case, claims)
            if is_open:
                outcomes["past the bound"] += 1
            elif actual in foreseen:
                outcomes[
                    "one of several foreseen" if len(foreseen) > 1 else "same devices" if actual else "no devices"
                ] += 1
                exercised |= case.features if actual else set()
            elif cause := case.known_bug(actual):
                outcomes[cause] += 1
            else:
                unexplained.append(
                    (pod["metadata"]["name"], sorted(case.features), foreseen, actual, failure(pod)[:80])
                )
    print(f"{3 * CASES} pods on 1.{MINOR}:", *(f"{count:5} {name}" for name, count in outcomes.most_common()), sep="\n")
    print(*unexplained, sep="\n")
    assert not unexplained
    assert exercised == set(FEATURES)
    assert outcomes["same devices"] > CASES


async def test_the_scheduler_agrees_on_every_case_of_the_cel_libraries(cluster):
    driver = "d.example.com"
    devices = [objects.device(f"d{n}", {"index": 1}) for n in range(len(TRUE) + 1)]
    await cluster.create_all([objects.node("n1", labels=LABEL), objects.resource_slice("n1", driver, devices)])
    await cluster.create(objects.device_class(driver))
    cluster.start_scheduler("stock", extenders=[])
    requests = [objects.request(driver, selectors=objects.selectors(expression)) for expression in (*TRUE, *FAILING)]
    made = [cluster.create(objects.claim(f"c{n}", request)) for n, request in enumerate(requests)]
    assert [str(e) for e in await asyncio.gather(*made, return_exceptions=True) if isinstance(e, Exception)] == []
    for n in range(len(requests)):
        await cluster.add(f"p{n}", claims=[f"c{n}"], scheduler="stock")

    async def decided():
        pods = [await cluster.pod(f"p{n}") for n in range(len(TRUE) + len(FAILING))]
        outcomes = [pod["spec"].get("nodeName") or failure(pod) for pod in pods]
        return all(outcomes) and outcomes

    outcomes = dict(zip([*TRUE, *FAILING], await until(decided, "every pod to be tried"), strict=True))
    assert {expression: outcomes[expression] for expression in TRUE} == dict.fromkeys(TRUE, "n1")
    assert [expression for expression in FAILING if "CEL runtime error" not in outcomes[expression]] == []
