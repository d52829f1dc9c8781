"""Random devices and claims, for comparing our forecast with the real allocator."""

import random

from extender.sandbox import objects

DRIVER = "case.example.com"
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
_LEAK_COUNTERS = {"taints", "match", "distinct", "shared"}
DEVICE_CLASS = objects.device_class(DRIVER, selectors=objects.selectors(f'"numa" in device.attributes["{DRIVER}"]'))
_DECOYS = 16
"""Huge devices that no class selects. 1.34 checks a request's nth pick against the slice's nth device.

At the start of a slice they make that check pass. At its end they only keep the scheduler from crashing on the index.
"""


class AllocationCase:
    """One node, its slices, and pods to be placed one after another.

    A wary case steers round every known bug of the allocator, so there no difference is excused.
    """

    def __init__(self, seed, minor):
        self.chance = chance = random.Random(seed)
        self.node, self.minor = f"n{seed}", minor
        self.features = set(chance.sample(FEATURES, chance.randint(1, 4)))
        self.wary = seed % 2 == 0
        if self.wary:
            self.features -= {"distinct", *(_LEAK_COUNTERS if "counters" in self.features else ())}
            self.features -= {"all"} if "alternatives" in self.features else set()
        self.setting = [objects.node(self.node, labels={"case": self.node}), *self._slices()]
        self.pods = [self._pod(f"{self.node}-p{n}") for n in range(3)]

    def known_bug(self, allocated):
        """The bug of this version's allocator that could explain a difference, the most telling first."""
        if self.wary:
            return None
        old = self.minor == 34
        bugs = {
            "one request takes a shared device twice": self.minor < 36
            and any(len(set(picks)) < len(picks) for picks in allocated or ()),
            "distinctAttribute lets equal values through": "distinct" in self.features,
            "All under firstAvailable mixes alternatives": old and {"all", "alternatives"} <= self.features,
            "counters are spent on a device that is not taken, or twice": self.minor < 37
            and "counters" in self.features
            and self.features & _LEAK_COUNTERS,
            "the nth pick is checked against the slice's nth device": old and self.features & {"capacity", "shared"},
        }
        return next((name for name, applies in bugs.items() if applies), None)

    def _one_or_two(self):
        """With the decoys, 1.34 would let `All` overfill a shared device that the same pod also takes."""
        return 1 if self.wary and {"all", "shared"} <= self.features else self.chance.choice([1, 1, 2])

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
        for s, spec in enumerate(specs):
            decoys = [objects.device(f"x{s}-{n}", capacity={"size": {"value": "99"}}) for n in range(_DECOYS)]
            spec["devices"] = decoys + spec["devices"] if self.wary else spec["devices"] + decoys
        if "counters" in self.features:  # From 1.35 they are in a slice of their own.
            specs = [spec | counters for spec in specs] if self.minor == 34 else [*specs, {"devices": [], **counters}]
        pool = {"name": self.node, "generation": 2, "resourceSliceCount": len(specs)}
        specs = [spec | {"pool": pool} for spec in specs]
        if "generations" in self.features:
            old = {"name": self.node, "generation": 1, "resourceSliceCount": 1}
            specs.insert(0, {"devices": [self._device("old") | {"consumesCounters": None}], "pool": old})
        for index, spec in enumerate(specs):
            made = objects.resource_slice(self.node, DRIVER, **spec)
            made["metadata"]["name"] += f"-{index}"
            made["spec"]["devices"] = made["spec"]["devices"] or None  # Even an empty list may not sit beside counters.
            if "network" in self.features:
                term = {"matchExpressions": [{"key": "case", "operator": "In", "values": [self.node]}]}
                made["spec"] |= {"nodeName": None, "nodeSelector": {"nodeSelectorTerms": [term]}}
            yield made

    def _wish(self):
        chance = self.chance
        wish = {"deviceClassName": DRIVER}
        count = 1 if self.wary and "shared" in self.features else chance.choice([1, 1, 2, 3])
        wish |= {"allocationMode": "All"} if self._uses("all", 0.4) else {"count": count}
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
        requests = [self._request(f"r{n}") for n in range(self._one_or_two())]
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
        claims = [self._claim(f"{name}-c{n}") for n in range(self._one_or_two())]
        names = [claim["metadata"]["name"] for claim in claims]
        return objects.pod(
            name, claims=names, namespace="team", scheduler="stock", nodeSelector={"case": self.node}
        ), claims
