"""Random devices and claims, for comparing our forecast with the real allocator."""

import random

from extender.sandbox import objects

DRIVER = "puzzle.example.com"
SELECTORS = [
    f'device.attributes["{DRIVER}"].numa == 0',
    f'device.attributes["{DRIVER}"].model in ["a", "b"]',
    f'device.attributes["{DRIVER}"].?fast.orValue(false)',
    f'device.attributes["{DRIVER}"].firmware.isGreaterThan(semver("1.2.0"))',
    f'device.capacity["{DRIVER}"].size.compareTo(quantity("8")) >= 0',
]
POLICIES = [
    {},
    {"requestPolicy": {"default": "2"}},
    {"requestPolicy": {"default": "2", "validValues": ["2", "4"]}},
    {"requestPolicy": {"default": "1", "validRange": {"min": "1", "max": "3", "step": "2"}}},
]
TAINT = {"key": "example.com/worn", "effect": "NoSchedule"}
FEATURES = (
    "selectors",
    "all",
    "alternatives",
    "match",
    "distinct",
    "capacity",
    "shared",
    "counters",
    "taints",
    "admin",
)
FEATURES += ("generations", "slices", "network")


class Puzzle:
    """One node, its slices, and pods to be placed one after another."""

    def __init__(self, seed, minor):
        self.chance = chance = random.Random(seed)
        self.node, self.minor = f"n{seed}", minor
        self.features = set(chance.sample(FEATURES, chance.randint(1, 4)))
        self.setting = [objects.node(self.node, labels={"puzzle": self.node}), *self._slices()]
        self.pods = [self._pod(f"{self.node}-p{n}") for n in range(3)]

    def _uses(self, feature, share=0.5):
        return feature in self.features and self.chance.random() < share

    def _device(self, name):
        chance = self.chance
        attributes = {"numa": chance.randint(0, 2), "model": chance.choice("abc")}
        attributes["firmware"] = {"version": f"1.{chance.randint(0, 12)}.0"}
        attributes |= {"fast": True} if chance.random() < 0.5 else {}
        device = objects.device(name, attributes, capacity={"size": {"value": chance.choice(["4", "8", "12"])}})
        if self._uses("shared", 0.7):
            device["allowMultipleAllocations"] = True
            device["capacity"]["size"] |= chance.choice(POLICIES)
        if self._uses("counters", 0.8):
            device["consumesCounters"] = [
                {"counterSet": "chip", "counters": {"lanes": {"value": str(chance.randint(1, 4))}}}
            ]
        if self._uses("taints", 0.4):
            device["taints"] = [TAINT]
        return device

    def _slices(self):
        counters = {"sharedCounters": [{"name": "chip", "counters": {"lanes": {"value": "8"}}}]}
        count = 2 if "slices" in self.features else 1
        specs = [
            {"devices": [self._device(f"d{s}{n}") for n in range(self.chance.randint(3, 8))]} for s in range(count)
        ]
        if "counters" in self.features:  # From 1.35 they are in a slice of their own.
            specs = [spec | counters for spec in specs] if self.minor == 34 else [*specs, {"devices": [], **counters}]
        pool = {"name": self.node, "generation": 2, "resourceSliceCount": len(specs)}
        specs = [spec | {"pool": pool} for spec in specs]
        if "generations" in self.features:
            old = {"name": self.node, "generation": 1, "resourceSliceCount": 1}
            specs.insert(0, {"devices": [objects.device("old")], "pool": old})
        for index, spec in enumerate(specs):
            made = objects.resource_slice(self.node, DRIVER, **spec)
            made["metadata"]["name"] += f"-{index}"
            if "network" in self.features:
                term = {"matchExpressions": [{"key": "puzzle", "operator": "In", "values": [self.node]}]}
                made["spec"] |= {"nodeName": None, "nodeSelector": {"nodeSelectorTerms": [term]}}
            yield made

    def _wish(self):
        chance = self.chance
        wish = {"deviceClassName": DRIVER}
        wish |= {"allocationMode": "All"} if self._uses("all", 0.4) else {"count": chance.choice([1, 1, 2, 3])}
        if self._uses("selectors", 0.8) or "allocationMode" in wish:
            wish["selectors"] = objects.selectors(chance.choice(SELECTORS))
        if self._uses("capacity", 0.7) or self._uses("shared"):
            wish["capacity"] = {"requests": {"size": str(chance.randint(1, 6))}}
        if self._uses("taints"):
            wish["tolerations"] = [{"key": TAINT["key"], "operator": "Exists"}]
        return wish

    def _request(self, name):
        if self._uses("alternatives", 0.7):
            return {"name": name, "firstAvailable": [{"name": f"o{n}", **self._wish()} for n in range(2)]}
        return {"name": name, "exactly": self._wish() | ({"adminAccess": True} if self._uses("admin", 0.3) else {})}

    def _claim(self, name):
        requests = [self._request(f"r{n}") for n in range(self.chance.choice([1, 1, 2]))]
        constraints = [
            {key: f"{DRIVER}/{attribute}", "requests": self.chance.choice([[], ["r0"]])}
            for key, attribute, feature in (
                ("matchAttribute", "numa", "match"),
                ("distinctAttribute", "model", "distinct"),
            )
            if self._uses(feature, 0.7)
        ]
        return objects.claim(name, *requests, namespace="team", constraints=constraints)

    def _pod(self, name):
        claims = [self._claim(f"{name}-c{n}") for n in range(self.chance.choice([1, 1, 2]))]
        names = [claim["metadata"]["name"] for claim in claims]
        return objects.pod(
            name, claims=names, namespace="team", scheduler="stock", nodeSelector={"puzzle": self.node}
        ), claims
