"""Turns a good document into an odd one."""

import copy

ODD = [
    None,
    True,
    -1,
    0,
    2**63,
    2**70,
    1.5,
    1e300,
    "",
    " ",
    "..",
    "a/b",
    "%2e?#",
    "-1",
    "1e999",
    "\x00\n\x1b",
    "é☃",
    "x" * 5000,
]
ODD += [[], {}, [None], [[]], [{}], ["x"], {"x": None}, {"name": {}}, [{"name": []}]]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def mutate(document, chance):
    document = copy.deepcopy(document)
    for _ in range(chance.choice([1, 1, 2, 3])):
        if places := list(_places(document)):
            parent, key = chance.choice(places)
            if chance.random() < 0.2:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(chance.choice(ODD))
    return document
