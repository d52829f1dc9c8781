"""Random pods with claims, and a cluster on which those cost all sorts of amounts."""

from extender.sandbox import objects
from tests.support.admission import container

PAGES = "hugepages-2Mi"
COSTS = {
    "cpu": {"cpu": {"mapping": {"deviceMultiplier": "2"}}},
    "sliver": {"cpu": {"mapping": {"deviceMultiplier": "100u"}}, "memory": {"mapping": {"deviceMultiplier": "1500m"}}},
    "memory": {"memory": {"mapping": {"deviceMultiplier": "1Gi"}}},
    "pages": {PAGES: {"mapping": {"deviceMultiplier": "4Mi"}}},
    "part-page": {PAGES: {"mapping": {"deviceMultiplier": "3Mi"}}},
    "overhead": {"cpu": {"overhead": {"perPod": "50m"}}, "memory": {"overhead": {"perContainer": "64Mi"}}},
    "mirrored": {"cpu": {"mapping": {"deviceMultiplier": "1"}}, "memory": {"mapping": {"deviceMultiplier": "64Mi"}}},
    "free": {},
}
POLICY = {
    "drivers": [
        {
            "name": f"{name}.test",
            "nodeAllocatableResources": cost,
            "accounting": "mirrored" if name == "mirrored" else "additive",
        }
        for name, cost in COSTS.items()
    ]
}
REQUESTS = {name: objects.request(f"{name}.test") for name in COSTS} | {
    "all": objects.request("cpu.test", allocationMode="All"),
    "either": {
        "name": "r",
        "firstAvailable": [{"name": n, "deviceClassName": f"{n}.test"} for n in ("cpu", "mirrored")],
    },
}
CLUSTER = [
    *(objects.device_class(f"{name}.test", extendedResourceName=f"example.com/{name}") for name in COSTS),
    *(
        objects.resource_slice("n1", f"{name}.test", [objects.device("d0"), objects.device("d1")])
        for name in COSTS
        if name != "memory"
    ),
    *(objects.template(name, request) for name, request in REQUESTS.items()),
    objects.claim("named", REQUESTS["cpu"]),
]
SMALL = {"cpu": "100m", "memory": "64Mi"}
SIDECARS = {
    "plain": (SMALL, {}),
    "guaranteed": (SMALL, SMALL),
    "pages": (SMALL | {"hugepages-1Gi": "1Gi"}, {"hugepages-1Gi": "1Gi"}),
}
AMOUNTS = {"cpu": ["0", "1m", "0.0001", "250m", "1", "3", "1e102"], "memory": ["0", "1", "1500m", "100M", "1Gi", "7Ei"]}


def _container(chance, name, claims, style, **more):
    requests, limits = {}, {}
    for resource, amounts in AMOUNTS.items() if style != "BestEffort" else ():
        amount = chance.choice(amounts[1:-1] if style == "Guaranteed" or chance.random() < 0.8 else amounts)
        places = [limits] if style == "Guaranteed" else chance.choice([[], [requests], [limits], [requests, limits]])
        for place in places:
            place[resource] = amount
        if limits.get(resource) and style != "Guaranteed" and chance.random() < 0.3:
            requests[resource] = "0"
    if (requests or limits) and chance.random() < 0.2:
        limits[PAGES] = chance.choice(["0", "2Mi", "8Mi"])
    if chance.random() < 0.05:
        limits[f"example.com/{chance.choice(list(COSTS))}"] = "1"
    return container(name, requests, limits, [claim for claim in claims if chance.random() < 0.6], **more)


def pod(chance, name):
    templates = chance.sample([*REQUESTS, "cpu", "cpu", "absent"], chance.randint(0, 3))
    templates, claims = list(dict.fromkeys(templates)), ["named"] * (chance.random() < 0.2)
    labels = {"sidecar": chance.choice(list(SIDECARS))} if chance.random() < 0.35 else {}
    made = objects.pod(
        name, templates=templates, claims=claims, labels=labels, scheduler=chance.choice(["default-scheduler", "other"])
    )
    style, aliases = chance.choice(["BestEffort", "Burstable", "Burstable", "Guaranteed"]), templates + claims
    made["spec"]["containers"] = [_container(chance, f"app{n}", aliases, style) for n in range(chance.randint(1, 3))]
    roles = chance.choices([{}, {"restartPolicy": "Always"}], k=chance.randint(0, 2))
    made["spec"]["initContainers"] = [
        _container(chance, f"init{n}", aliases, style, **role) for n, role in enumerate(roles)
    ]
    unusual = [
        {"resources": {}},
        {"resources": {"limits": {"cpu": "64"}}},
        {"os": {"name": "windows"}},
        {"nodeName": "n1"},
    ]
    made["spec"] |= chance.choice(unusual) if chance.random() < 0.2 else {}
    return made
