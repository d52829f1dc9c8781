"""What the webhook writes into a pod."""

import pytest
import structlog
from structlog.testing import capture_logs

from extender.sandbox import objects
from extender.webhook import mutate
from policy.admission.routing import Routing
from policy.model.pod_resources import MARK
from tests.support.admission import Admitter, container
from tests.support.builders import COSTLY_SELECTORS, DRIVER, allocated, cpu_device, running, sample, with_devices

PAGES = "hugepages-2Mi"


def devices(*listed, node="n1", **spec):
    """Their mappings come from RULES, as on a cluster with the gate off."""
    made = [objects.device(f"d{n}", {"kind": kind}) for n, kind in enumerate(listed)]
    return with_devices(*made, node=node, **spec)[1:]


def rule(kind, accounting="additive", **resources):
    mapped = {
        name.replace("pages", PAGES): value if isinstance(value, dict) else {"mapping": {"deviceMultiplier": value}}
        for name, value in resources.items()
    }
    selector = f'device.attributes["{DRIVER}"].kind == "{kind}"'
    return {"name": DRIVER, "selector": selector, "nodeAllocatableResources": mapped, "accounting": accounting}


RULES = [
    rule("one", cpu="1"),
    rule("four", cpu="4"),
    rule("mirrored", "mirrored", cpu="4"),
    rule("third", cpu="333333333n"),
    rule("memory", memory="1Gi"),
    rule("pages", pages="4Mi"),
    rule("more-pages", pages="8Mi"),
    rule("part-page", pages="1Mi", cpu="1"),
    rule("overhead", cpu={"overhead": {"perPod": "100m", "perContainer": "10m"}}),
    rule("both", cpu={"mapping": {"deviceMultiplier": "2"}, "overhead": {"perPod": "100m"}}),
    rule("free"),
]


def wants(kind=None, count=1, **more):
    selectors = objects.selectors(f'device.attributes["{DRIVER}"].kind == "{kind}"') if kind else []
    return objects.request(DRIVER, count, selectors=selectors, **more)


def template(*requests):
    return objects.template("t", *(request | {"name": f"r{n}"} for n, request in enumerate(requests)))


def pod(*containers, init=(), **more):
    made = objects.pod("p", scheduler="default-scheduler", **({"templates": ["t"]} | more))
    made["spec"] |= {"containers": list(containers)} if containers else {}
    made["spec"] |= {"initContainers": list(init)} if init else {}
    return made


def either(*options):
    return {"name": "r", "firstAvailable": [o["exactly"] | {"name": f"o{n}"} for n, o in enumerate(options)]}


def requests(cpu, memory="0"):
    return {"requests": {"cpu": cpu, "memory": memory}}


SIZE = {"cpu": "1", "memory": "1Gi"}
GUARANTEED = container("app", SIZE, SIZE, ["t"])
RESERVED = {"reservedFor": [{"name": "other", "uid": "u"}]}
NAMED = {"templates": [], "claims": ["c"]}


def reserved(claim):
    return claim | {"status": claim["status"] | RESERVED}


# The cluster, the pod, and then either its spec.resources or a part of the warning.
CASES = {
    "a-count": ([*devices("four", "four"), template(wants(count=2))], pod(), requests("8")),
    "on-top-of-containers": (
        [*devices("four"), template(wants())],
        pod(container("app", SIZE, claims=["t"])),
        requests("5", "1Gi"),
    ),
    "the-cheapest-device": ([*devices("four", "one"), template(wants())], pod(), requests("1")),
    "the-cheapest-that-one-node-has": (
        [*devices("four", "one"), *devices("one", node="n2"), template(wants(count=2))],
        pod(),
        requests("5"),
    ),
    "more-than-any-node-has-yet": ([*devices("four"), template(wants(count=3))], pod(), requests("12")),
    "a-selector": ([*devices("one", "four"), template(wants("four"))], pod(), requests("4")),
    "several-requests": (
        [*devices("one", "memory"), template(wants("one"), wants("memory"))],
        pod(),
        requests("1", "1Gi"),
    ),
    "all-on-the-smallest-node": (
        [*devices("one", "one", "one"), *devices("one", "one", node="n2"), template(wants(allocationMode="All"))],
        pod(),
        requests("2"),
    ),
    "the-cheapest-alternative": (
        [*devices("one", "one", "four"), template(either(wants("four"), wants("one", 2)))],
        pod(),
        requests("2"),
    ),
    "an-alternative-that-costs-nothing": (
        [*devices("four", "free"), template(either(wants("four"), wants("free")))],
        pod(),
        None,
    ),
    "admin-access-is-free": ([*devices("four"), template(wants(adminAccess=True))], pod(), None),
    "rounded-once": ([*devices(*["third"] * 3), template(wants(count=3))], pod(), requests("1")),
    "overhead-for-each-container": (
        [*devices("overhead"), template(wants())],
        pod(container("a", claims=["t"]), container("b", claims=["t"]), container("c")),
        requests("120m"),
    ),
    "a-mirrored-request-offsets": (
        [*devices("mirrored"), template(wants())],
        pod(container("a", {"cpu": "1"}, claims=["t"])),
        requests("4"),
    ),
    "or-covers-it-all": (
        [*devices("mirrored"), template(wants())],
        pod(container("a", {"cpu": "4"}, claims=["t"])),
        None,
    ),
    "an-offset-decides-which-is-cheapest": (
        [*devices("one", "mirrored"), template(wants())],
        pod(container("a", {"cpu": "4"}, claims=["t"])),
        None,
    ),
    "init-containers-and-sidecars": (
        [*devices("one"), template(wants())],
        pod(
            container("app", {"cpu": "1"}),
            init=[
                container("side", {"cpu": "2"}, restartPolicy="Always"),
                container("init", {"cpu": "3"}, claims=["t"]),
            ],
        ),
        requests("6"),
    ),
    "exact-hugepages": (
        [*devices("pages"), template(wants())],
        pod(container("app", SIZE | {PAGES: "2Mi"}, {PAGES: "2Mi"})),
        {"requests": SIZE | {PAGES: "6Mi"}, "limits": {PAGES: "6Mi"}},
    ),
    "inexact-hugepages": ([*devices("pages", "more-pages"), template(wants())], pod(), "whole pages"),
    "part-of-a-page-is-left-out": ([*devices("part-page"), template(wants())], pod(), requests("1")),
    "guaranteed-with-exact-cpus": (
        [*devices("four"), template(wants())],
        pod(GUARANTEED),
        {"requests": SIZE | {"cpu": "5"}, "limits": SIZE | {"cpu": "5"}},
    ),
    "guaranteed-with-inexact-cpus": ([*devices("four", "one"), template(wants())], pod(GUARANTEED), "Guaranteed"),
    "guaranteed-with-overhead": ([*devices("overhead"), template(wants())], pod(GUARANTEED), "Guaranteed"),
    "guaranteed-with-memory": ([*devices("memory"), template(wants())], pod(GUARANTEED), "Guaranteed"),
    "a-named-claim": ([*devices("four"), objects.claim("c", wants())], pod(**NAMED), requests("4")),
    "its-real-allocation": ([*devices("one", "four"), allocated("c", "d1")], pod(**NAMED), requests("4")),
    "reserved-it-costs-only-overhead": (
        [*devices("both"), reserved(allocated("c", "d0"))],
        pod(**NAMED),
        requests("100m"),
    ),
    "an-extended-resource": (
        [*devices("four", "four"), objects.device_class(DRIVER, extendedResourceName="example.com/d")],
        pod(container("app", {"example.com/d": "2"}, {"example.com/d": "2"}), templates=[]),
        requests("8"),
    ),
    "no-slice-and-a-selector-that-proves-the-rule": (
        [objects.device_class(DRIVER), template(wants("four", 2))],
        pod(),
        requests("8"),
    ),
    "no-slice-and-several-rules": ([objects.device_class(DRIVER), template(wants())], pod(), None),
    "no-slice-for-this-kind": ([*devices("one"), template(wants("four"))], pod(), requests("4")),
    "published-and-exact": ([*with_devices(cpu_device("d0", 3)), template(wants())], pod(), requests("3")),
    "published-and-inexact": (
        [*with_devices(cpu_device("d0", 3), cpu_device("d1", 4)), template(wants())],
        pod(),
        "is on",
    ),
    "its-own-pod-level-values": ([*devices("one"), template(wants())], pod(resources=requests("500m")), "of its own"),
    "its-own-values-that-cover-it": ([*devices("one"), template(wants())], pod(resources=requests("1")), None),
    "its-own-values-for-another-resource": (
        [*devices("memory"), template(wants())],
        pod(resources=requests("9")),
        "of its own",
    ),
    "windows": ([*devices("one"), template(wants())], pod(os={"name": "windows"}), "Windows"),
    "opted-out": ([*devices("one"), template(wants())], pod(labels={"dra-extender/mirror": "false"}), None),
    "its-namespace-opted-out": (
        [
            *devices("one"),
            template(wants()),
            {"kind": "Namespace", "metadata": {"name": "default", "labels": {"dra-extender/mirror": "false"}}},
        ],
        pod(),
        None,
    ),
    "no-template": (devices("one"), pod(), "ResourceClaimTemplate t does not exist"),
    "no-class": ([template(wants())], pod(), f"DeviceClass {DRIVER} does not exist"),
    "a-selector-that-we-cannot-evaluate": (
        [*devices("one"), template(objects.request(DRIVER, selectors=objects.selectors("nonsense(")))],
        pod(),
        "cannot be evaluated",
    ),
    "an-absurd-request": ([*devices("one"), template(wants())], pod(container("a", {"cpu": "1e102"})), "too large"),
}


@pytest.mark.parametrize(("cluster", "came", "wanted"), CASES.values(), ids=CASES)
async def test_a_pod_is_mirrored_or_left_and_is_routed_either_way(cluster, came, wanted):
    admitter = Admitter(*cluster, policy={"drivers": RULES}, routing=Routing("ours"))
    left, warning = await admitter.admit(came)
    assert left["spec"] == came["spec"] | {"schedulerName": "ours"} | (
        {"resources": wanted} if isinstance(wanted, dict) else {}
    )
    assert wanted in warning if isinstance(wanted, str) else not warning
    keys = (
        [f"{part}.{name}" for part, amounts in wanted.items() for name in sorted(amounts)]
        if isinstance(wanted, dict)
        else []
    )
    assert left["metadata"].get("annotations", {}).get(MARK, "") == ",".join(keys)
    assert await admitter.admit(left) == (left, warning)


def of_kinds(name, *kinds):
    return [obj for obj in sample(name) if obj["kind"] in kinds]


@pytest.mark.parametrize(
    ("driver", "request_", "wanted"),
    [
        ("dra-cpu-individual", objects.request("dra.cpu", 4), requests("4")),
        ("dra-cpu-grouped", objects.request("dra.cpu", capacity={"requests": {"dra.cpu/cpu": "10"}}), requests("10")),
        (
            "example-cpu",
            objects.request("cpu.example.com", capacity={"requests": {"cpu.example.com/cpu": "2"}}),
            requests("2"),
        ),
        ("dra-memory", objects.request("dra.memory", capacity={"requests": {"size": "256Mi"}}), requests("0", "256Mi")),
        ("nvidia-gpu", objects.request("gpu.nvidia.com"), None),
    ],
    ids=range(5),
)
@pytest.mark.parametrize(
    "kinds", [("DeviceClass", "ResourceSlice"), ("DeviceClass",)], ids=["listed", "scaled-to-zero"]
)
async def test_real_drivers(driver, request_, wanted, kinds):
    left, warning = await Admitter(*of_kinds(driver, *kinds), template(request_)).admit(pod())
    assert (left["spec"].get("resources"), warning) == (wanted, "")


@pytest.mark.parametrize(
    "expression", ['device.driver == "dra.cpu" || true', 'true ? true : device.driver == "dra.cpu"', "true"]
)
async def test_a_selector_that_does_not_pin_the_driver_proves_nothing(expression):
    device_class = objects.device_class("dra.cpu", selectors=objects.selectors(expression))
    assert await Admitter(device_class, template(objects.request("dra.cpu"))).admit(pod()) == (pod(), "")


async def test_with_the_gate_on_rules_alone_prove_nothing():
    admitter = Admitter(objects.device_class("dra.cpu"), template(objects.request("dra.cpu")), gate=True)
    assert "is on" in (await admitter.admit(pod()))[1]


async def test_a_second_pass_starts_again_and_a_doubt_then_takes_the_first_back():
    admitter = Admitter(*devices("four"), template(wants()), policy={"drivers": RULES})
    first, _ = await admitter.admit(pod())
    first["spec"]["containers"].append(container("sidecar", {"cpu": "1", PAGES: "2Mi"}, {PAGES: "2Mi"}))
    first["spec"]["resources"] = {"requests": {"cpu": "4", "memory": "0", PAGES: "2Mi"}, "limits": {PAGES: "2Mi"}}
    assert (await admitter.admit(first))[0]["spec"]["resources"]["requests"]["cpu"] == "5"
    admitter.problem = "stale"
    left, warning = await admitter.admit(first)
    assert ("resources" in left["spec"], left["metadata"]["annotations"], "stale" in warning) == (False, {}, True)
    assert admitter.metrics.registry.get_sample_value("dra_extender_webhook_unmirrored_total", {"cause": "Stale"}) == 1


async def test_a_template_that_the_watch_has_not_shown_is_read_and_a_new_slice_changes_the_price():
    admitter = Admitter(*devices("four"), policy={"drivers": RULES})
    admitter.on_server["t"] = template(wants())
    assert (await admitter.admit(pod()))[0]["spec"]["resources"] == requests("4")
    admitter.put(*devices("one", node="n2"))
    assert (await admitter.admit(pod()))[0]["spec"]["resources"] == requests("1")


async def test_a_costly_selector_or_a_fault_costs_only_the_mirroring(monkeypatch):
    costly = objects.selectors(COSTLY_SELECTORS["regex"].replace("DRIVER", DRIVER).replace("uuid", "kind"))
    admitter = Admitter(*devices("one"), template(objects.request(DRIVER, selectors=costly)), routing=Routing("ours"))
    routed = pod() | {"spec": pod()["spec"] | {"schedulerName": "ours"}}
    left, warning = await admitter.admit(pod())
    assert (left, "not mirrored" in warning) == (routed, True)
    monkeypatch.setattr(mutate.ClaimPricer, "cost", lambda *_: 1 / 0)
    assert await admitter.admit(pod()) == (
        routed,
        warning.partition("requests: ")[0] + "requests: the webhook failed: see its log",
    )


TOLERATION = {"key": "pool", "operator": "Exists", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("routing", "spec", "change"),
    [
        (Routing(), {}, {}),
        (Routing("ours"), {"resourceClaims": []}, {}),
        (Routing("ours"), {"schedulerName": "other"}, {}),
        (Routing("ours"), {"nodeName": "n1"}, {}),
        (Routing("ours", True, "pool"), {"resourceClaims": []}, {"schedulerName": "ours", "tolerations": [TOLERATION]}),
        (Routing("ours", True, "pool"), {"schedulerName": "ours", "tolerations": [{"operator": "Exists"}]}, {}),
    ],
    ids=range(6),
)
async def test_routing_and_that_a_pod_which_keeps_its_scheduler_is_still_mirrored(routing, spec, change):
    came = pod()
    came["spec"] |= spec
    left, _ = await Admitter(*devices("one"), template(wants()), policy={"drivers": RULES}, routing=routing).admit(came)
    assert left["spec"] == came["spec"] | change | (
        {"resources": requests("1")} if came["spec"]["resourceClaims"] else {}
    )


async def test_observing_only_warns():
    admitter = Admitter(
        *devices("one"), template(wants()), policy={"drivers": RULES}, routing=Routing("ours"), observe=True
    )
    left, warning = await admitter.admit(pod())
    assert left == pod()
    assert warning == (
        'dra-extender: would set spec.resources to {"requests":{"cpu":"1","memory":"0"}} '
        'dra-extender: would set spec.schedulerName to "ours"'
    )


def marked(made, cpu, mark="requests.cpu"):
    made["spec"]["resources"] = {"requests": {"cpu": str(cpu)}}
    made["metadata"]["annotations"] = {} if mark is None else {MARK: mark}
    return made


@pytest.mark.parametrize(("figure", "total"), [(5, "5"), (1, "5"), (7, "7")])
@pytest.mark.parametrize("mark", ["requests.cpu", "", "nonsense"])
def test_a_marked_pod_costs_the_larger_of_its_figure_and_its_true_total(offline, figure, total, mark):
    subject = marked(objects.pod("subject", 1, claims=["c"]), figure, mark)
    verdict = offline.explain(*with_devices(cpu_device("d0", 4)), objects.claim("c", wants()), subject)
    assert (verdict["fits"], verdict["requests"]) == (True, {"cpu": total})


@pytest.mark.parametrize(
    ("holder", "used", "hidden"),
    [
        (running("r", 1, claims=["c"]), ("1", "4"), {"cpu": "4"}),
        (marked(running("r", 1, claims=["c"]), 5), ("1", "4"), {}),
        (marked(running("r", 1, claims=["c"]), 2), ("1", "4"), {"cpu": "3"}),
        (marked(running("r", 1, claims=["c"]), 2, mark=None), ("2", "3"), {"cpu": "3"}),
        (
            marked(
                running(
                    "r",
                    1,
                    claims=["c"],
                    status={"allocatedResources": {"cpu": "5"}, "resources": {"requests": {"cpu": "5"}}},
                ),
                5,
            ),
            ("1", "4"),
            {},
        ),
    ],
    ids=["unmirrored", "mirrored", "too-low", "mark-removed", "running-on-1.37"],
)
def test_a_bound_pod_is_charged_once_and_what_it_hides_is_shown(offline, holder, used, hidden):
    cluster = [*with_devices(cpu_device("d0", 4)), allocated("c", "d0"), holder]
    (node,) = offline.json("nodes", objects=cluster)["nodes"]
    assert (node["resources"]["cpu"]["requested"], node["resources"]["cpu"]["claimed"]) == used
    assert (node["hidden"], node["hiddenPods"]) == (hidden, ["default/r"] * len(hidden))
    assert ("n1: default/r" in offline.run("nodes", objects=cluster).stdout) == bool(hidden)
    limit = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"cpu": "5"}}}
    verdict = offline.explain(*cluster, limit, objects.pod("subject", 1), policy={"quota": {"enforce": True}})
    assert verdict["quota"][0]["used"] == "5"


async def test_the_price_follows_slices_that_go_or_are_hidden_by_a_newer_generation():
    admitter = Admitter(*devices("four"), template(wants()), policy={"drivers": RULES})
    cheap, dear = devices("one", node="n2")[0], devices("four", node="n3")[0]
    cheap["spec"]["pool"]["resourceSliceCount"] = 2  # A node whose own slices are complete would keep them.
    dear["spec"]["pool"] = cheap["spec"]["pool"] | {"generation": 2}
    drop = admitter.cache.cluster.slices.drop
    for change, cpu in (
        (lambda: admitter.put(cheap), "1"),
        (lambda: admitter.put(dear), "4"),
        (lambda: drop(dear["metadata"]["name"]), "1"),
        (lambda: drop(cheap["metadata"]["name"]), "4"),
    ):
        change()
        assert (await admitter.admit(pod()))[0]["spec"]["resources"] == requests(cpu)


async def test_the_policy_can_let_a_guaranteed_pod_be_mirrored():
    cluster = [*devices("memory"), template(wants())]
    assert "static CPU manager" in (await Admitter(*cluster, policy={"drivers": RULES}).admit(pod(GUARANTEED)))[1]
    admitter = Admitter(*cluster, policy={"drivers": RULES, "mirroring": {"guaranteed": True}})
    left, warning = await admitter.admit(pod(GUARANTEED))
    whole = {"cpu": "1", "memory": "2Gi"}
    assert (left["spec"]["resources"], warning) == ({"requests": whole, "limits": whole}, "")


@pytest.mark.parametrize(
    ("came", "limits"),
    [
        (pod(container("app", SIZE, SIZE | {"cpu": "2"}, ["t"])), {"cpu": "6", "memory": "1Gi"}),
        (pod(container("app", SIZE, {"memory": "2Gi"}, ["t"])), {"memory": "2Gi"}),
        (pod(GUARANTEED, container("unlimited")), None),
        (pod(GUARANTEED, init=[container("i", SIZE | {"cpu": "1m"}, SIZE)]), {"cpu": "5001m", "memory": "1Gi"}),
    ],
)
async def test_where_the_server_would_default_limits_we_write_them_and_the_pod_stays_burstable(came, limits):
    admitter = Admitter(*devices("four"), template(wants()), policy={"drivers": RULES})
    assert "limits" not in (await admitter.admit(came))[0]["spec"]["resources"]
    admitter.mutator.defaults_pod_limits = lambda: True
    left, _ = await admitter.admit(came)
    assert left["spec"]["resources"].get("limits") == limits
    assert (await admitter.admit(left))[0] == left


async def test_an_observer_logs_once_for_each_workload_and_counts_nothing_as_done(monkeypatch):
    monkeypatch.setattr(mutate, "log", structlog.wrap_logger(None, wrapper_class=structlog.BoundLogger))
    cluster = [*devices("four"), template(wants())]
    admitter = Admitter(*cluster, policy={"drivers": RULES}, routing=Routing("ours"), observe=True)
    with capture_logs() as logs:
        for owner in "aabab":
            came = pod()
            came["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": owner}]
            assert (await admitter.admit(came))[0] == came
    assert [(line["workload"], len(line["changes"])) for line in logs] == [("ReplicaSet/a", 2), ("ReplicaSet/b", 2)]
    value = admitter.metrics.registry.get_sample_value
    assert value("dra_extender_webhook_routed_total") == 0
    assert value("dra_extender_webhook_admissions_total", {"result": "observed"}) == 5


async def test_observing_names_only_the_toleration_that_it_would_add():
    admitter = Admitter(routing=Routing("ours", True, "pool"), observe=True)
    _, warning = await admitter.admit(pod(templates=[], tolerations=[{"key": "theirs"}]))
    assert ("would add a toleration of pool" in warning, "theirs" in warning) == (True, False)
