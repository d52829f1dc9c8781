import pytest

from policy.devices import selectors
from policy.model import slices
from tests.support.builders import DATA, sample

LINES = (DATA / "samples/cel.txt").read_text().splitlines()
FILES = {
    "numa": "dra-cpu-grouped",
    "cpu": "dra-cpu-individual",
    "memory": "dra-memory",
    "gpu": "example-gpu",
    "nri": "nri-topology-aware",
    "nvidia": "nvidia-gpu",
}
MIG = {
    "name": "mig",
    "attributes": {"type": {"string": "mig"}, "profile": {"string": "2g.20gb"}},
    "capacity": {"memory": {"value": "20Gi"}, "multiprocessors": {"value": "14"}},
}
ROOTS = {"name": "roots", "attributes": {"resource.kubernetes.io/pcieRoot": {"strings": ["pci0000:20", "pci0000:30"]}}}

# For each line, its answer on each device of a sample: yes, no, or an error, which is "cannot tell".
ANSWERS = [
    {"numa": "yy", "nvidia": "nnnn"},
    {"nvidia": "yyyy", "mig": "n", "cpu": "nnnn"},
    {"nvidia": "nnnn", "mig": "y"},
    {"memory": "ny", "gpu": "nn"},
    {"numa": "ny", "nvidia": "nnyy", "gpu": "??"},
    {"cpu": "nnnn", "numa": "??"},
    {"cpu": "nnnn", "nri": "??"},
    {"nri": "yy", "gpu": "??"},
    {"mig": "n", "nvidia": "????"},
    {"gpu": "ny"},
    {"nvidia": "yyyy", "mig": "?"},
    {"nvidia": "yyyy", "mig": "n"},
    {"mig": "y", "nvidia": "????"},
    {"gpu": "yy"},
    {"gpu": "yy", "nvidia": "????"},
    {"nvidia": "yyyy"},
    {"numa": "yy", "gpu": "nn", "cpu": "nnnn"},
    {"numa": "ny"},
    {"memory": "yn"},
    {"nvidia": "yyyy"},
    {"gpu": "yy"},
    {"nvidia": "yyyy"},
    {"numa": "yn", "cpu": "yyyy"},
    {"nvidia": "yyyy", "gpu": "nn"},
    {"numa": "yy", "cpu": "nnnn", "gpu": "nn"},
    {"nvidia": "yyyy", "mig": "n", "cpu": "yyyy"},
    {"nvidia": "ynnn", "roots": "n"},
    {"roots": "y", "nvidia": "????"},
    {"nvidia": "nnny", "gpu": "nn"},
    {"gpu": "yy", "nvidia": "nnnn"},
    {"nvidia": "yyyy", "gpu": "??"},
    {"cpu": "yyyy", "gpu": "yy"},
    {"memory": "ny", "gpu": "nn"},
]


def devices(name):
    if name in FILES:
        return [
            d for raw in sample(FILES[name]) if raw["kind"] == "ResourceSlice" for d in slices.parse_slice(raw).devices
        ]
    spec = {"driver": "gpu.nvidia.com", "pool": {"name": "p"}, "devices": [{"mig": MIG, "roots": ROOTS}[name]]}
    return slices.parse_slice({"metadata": {"name": "s"}, "spec": spec}).devices


def answers(expression, name):
    return "".join({True: "y", False: "n", None: "?"}[selectors.match_all([expression], d)] for d in devices(name))


@pytest.mark.parametrize(("expression", "wanted"), list(zip(LINES, ANSWERS, strict=True)), ids=range(1, len(LINES) + 1))
def test_every_line_of_the_samples(expression, wanted):
    assert {name: answers(expression, name) for name in wanted} == wanted


@pytest.mark.parametrize(
    "expression",
    [
        'quantity("1Gi") != quantity("2Gi") && quantity("1k") == quantity("1000")',
        'quantity("1Gi").add(quantity("1Gi")).sub(1).isLessThan(quantity("2Gi"))',
        'quantity("500m").asApproximateFloat() == 0.5 && !quantity("500m").isInteger()',
        'semver("1.10.0").isGreaterThan(semver("1.9.0")) && semver("1.0.0-rc.2").isLessThan(semver("1.0.0-rc.10"))',
        'semver("1.0.0-rc.1").isLessThan(semver("1.0.0")) && !isSemver("1.0") && !isQuantity("1K")',
        "\"device.attributes['x']\".size() == 22",
    ],
)
def test_kubernetes_functions(expression):
    assert answers(expression, "mig") == "y"


@pytest.mark.parametrize(
    "expression",
    [
        "[1].all(i, v, v == 2)",
        "this is not CEL",
        "1 + 1",
        'quantity("1").compareTo(semver("1.0.0")) == 0',
        "lists.range(100000000).size() < 0",
        "cel.bind(l, [0,1,2,3,4,5,6,7,8,9], " + "l.all(x, " * 9 + "x >= 0" + ")" * 10,
        'cel.bind(a, "aaaaaaaa", ' + 'cel.bind(a, a.replace("a", a), ' * 8 + "a == ''" + ")" * 9,
        "true && " * 2000 + "false",
    ],
    ids=range(8),
)
def test_what_we_cannot_or_will_not_evaluate_is_uncertain_and_never_no(expression):
    assert answers(expression, "mig") == "?"
