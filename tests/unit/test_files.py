"""The policy file and manifests, as people really save them, and when they are wrong."""

import codecs
import json
from dataclasses import astuple, replace

import pytest
import yaml

from extender.sandbox import objects
from policy.config import settings
from tests.support.builders import DATA, sample

POLICY = (DATA / "policy.yaml").read_text()
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "empty-documents": lambda text: f"---\n# nothing\n---\n{text}\n---\n".encode(),
    "unquoted": lambda text: text.replace('"4"', "4").replace('"False"', "False").replace('"0.1"', "0.1").encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


def test_every_key_of_the_policy_is_read():
    policy = settings.parse_policy(POLICY.encode())
    assert astuple(replace(policy, rules=()))[1:8] == (
        (True, (("cpu", 1), ("memory", 1))),
        5400,
        "Auto",
        {"cpu": 10**8, "memory": 2**30 * 10**9},
        False,
        True,
        {"gpu.nvidia.com": "example.com/gpus"},
    )
    assert policy.rules[0].unhealthy_conditions == (("Ready", "False"),)


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(offline, save):
    assert settings.parse_policy(save(POLICY)) == settings.parse_policy(POLICY.encode())
    text = json.dumps(objects.node("n1")) + "\n---\n" + (DATA / "samples/example-cpu.yaml").read_text()
    clean, saved = (offline.json("explain", "cruncher", objects=content) for content in (text.encode(), save(text)))
    assert saved == clean
    assert clean["nodes"][0]["requests"] == {"cpu": "3"}


def test_kubectls_lists_and_tabbed_json_read_like_documents(offline):
    found = sample("dra-memory")
    listed = {"apiVersion": "v1", "kind": "List", "items": found}
    forms = [yaml.safe_dump_all(found), yaml.safe_dump(listed), json.dumps(listed, indent="\t")]
    first, *others = (offline.json("explain", "router", objects=form.encode()) for form in forms)
    assert (others, first["nodes"][0]["fits"]) == ([first, first], True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "version: is required"),
        ("version: 2", "version: Input should be '1'"),
        ("[]", "the file: expected keys and values"),
        ("version: 1\nscoring: {stratgy: x}", "scoring.stratgy: unknown key"),
        ("version: 1\nversion: 1", "line 2: the key 'version' is repeated"),
        ("version: 1\n---\nversion: 1", "expected one YAML document, found 2"),
        ("version: 1\n\tdrivers: []", "line 2: not valid YAML"),
        ("version: 1\nhealth: {quarantineFor: 60}", "health.quarantineFor: expected a duration with a unit"),
        ("version: 1\nreserve: {cpu: lots}", "reserve.cpu: "),
        ("version: 1\nreserve: {gpu: 1}", "reserve.gpu: expected cpu, memory or hugepages"),
        ("version: 1\ndrivers: [{name: d, selector: 'device.'}]", "drivers[0].selector: not a usable CEL selector"),
        (
            "version: 1\ndrivers: [{name: d, nodeAllocatableResources: {cpu: {mapping: {deviceMultiplier: 0}}}}]",
            "must be positive",
        ),
        ("version: 1\ndrivers: [{name: d, nodeAllocatableResources: {cpu: {maping: {}}}}]", "cpu.maping: unknown key"),
        ("version: 1\nquota: {deviceClassMappings: [{name: a, deviceClassNames: [c, c]}]}", "has c twice"),
        ("version: 1\n" + "#" * 2**20, "larger than the limit of 1 MiB"),
        ("a: " + "[" * 200 + "]" * 200, "nested more than 100 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases expand"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_policy_names_the_cause_and_exits_2(offline, content, message):
    for command in ("serve", "nodes"):
        result = offline.run(command, "--kubeconfig=absent", policy=content.encode())
        assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
        assert message in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([objects.node("n1")], "there is no pod p"),
        ([objects.pod("p", claims=["c"])], "needs the ResourceClaim default/c, which is missing"),
        ([objects.pod("p", templates=["t"])], "needs the ResourceClaimTemplate default/t, which is missing"),
        ([objects.pod("p", "4 cores")], "Pod p: cpu: expected a quantity such as 500m or 2Gi, got '4 cores'"),
        ([objects.pod("p", namespace="a"), objects.pod("p", namespace="b")], "which pod: a/p or b/p?"),
        ([{"metadata": {}}], "kind: is required"),
        ([{"kind": "pod"}], "kind: pod is not spelled as Kubernetes spells it"),
        ([{"kind": "Pod."}], "kind: Pod. is not spelled as Kubernetes spells it"),
        ([{"kind": "Pod "}], "kind: 'Pod ' is not spelled as Kubernetes spells it"),
        ([{"kind": "Resource Claim"}], "kind: Resource Claim is not spelled as Kubernetes spells it"),
        ([{"kind": "\uff30od"}], "is not spelled as Kubernetes spells it"),
        ([{"kind": "Deployment"}], "there is no pod p"),
        (b"\xff\x00\x01", "not UTF-8 or UTF-16 text"),
    ],
)
def test_bad_manifests_name_the_cause_and_exit_2(offline, content, message):
    result = offline.run("explain", "p", objects=content)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_device_that_is_taken_twice_is_named_once(offline):
    printed = offline.run("explain", "cruncher", objects=[objects.node("n1"), *sample("example-cpu")]).output
    assert "numa-0 (2 shares)" in printed


def test_names_cannot_steer_the_terminal(offline):
    name = "[red]n\x1b[2J"
    printed = offline.run("explain", "p", objects=[objects.node(name), objects.pod("p", 1)]).output
    assert "[red]n\\x1b[2J" in printed
