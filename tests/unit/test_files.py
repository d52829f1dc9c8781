"""The policy file and manifests, as people really save them, and when they are wrong."""

import codecs
import json
import threading
import tracemalloc
from dataclasses import astuple, replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import yaml

from extender.sandbox import objects
from policy.config import settings
from policy.model import documents
from tests.support.builders import DATA, allocated, running, sample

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
        ("version: 1\ndrivers: [{name: d, unhealthySelector: !device.ok }]", "!device.ok is read as a YAML tag"),
        ("a: &a [*a]", "the alias *a has no complete anchor"),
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
        (b"kind: Node\nmetadata: {name: a}\nkind: Node\nmetadata: {name: b}", "line 4: the key 'metadata' is repeated"),
        (b'{"kind": "Node"}\n{"kind": "Node"}\n{"kind": "No', "line 3: not valid JSON"),
        ({"kind": "List", "items": []}, "there is no object that we read"),
        ([running("r", claims=["a", "b"]), allocated("a", "d")], "ResourceClaims that the files lack: default/b."),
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


NODES = [objects.node(name) for name in "abc"]
KUSTOMIZATION = "resources: [a.yaml]\nnamespace: team\n"
PIPED = {
    "json documents": "".join(json.dumps(node, indent=2) for node in NODES),
    "json lines": "".join(json.dumps(node) + "\r\n" for node in NODES),
    "json between dashes": "\n---\n".join(map(json.dumps, NODES)),
    "a repeated key": yaml.safe_dump_all(NODES).replace("  name:", "  name: first\n  name:"),
    "a repeated key in json": json.dumps(NODES).replace('"name":', '"name": "first", "name":'),
    "a kustomization": KUSTOMIZATION + "---\n" + yaml.safe_dump_all(NODES),
    "merge keys": f"- &a {json.dumps(NODES[0])}\n" + "".join(f"- {{metadata: {{name: {n}}}, <<: *a}}\n" for n in "bc"),
}


@pytest.mark.parametrize("text", PIPED.values(), ids=PIPED)
def test_what_people_pipe_in_reads_like_a_list(offline, text):
    assert offline.json("nodes", objects=text.encode()) == offline.json("nodes", objects=NODES)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [("-f .", "ab"), ("-f . -R", "abc"), ("-f a.yaml,below", "ac"), ("-f *.json", "b"), ("-f below/c,d.yml", "c")],
)
def test_directories_lists_and_patterns_are_read_as_by_kubectl(offline, monkeypatch, arguments, names):
    monkeypatch.chdir(offline.directory)
    (offline.directory / "below").mkdir()
    files = dict(zip(("a.yaml", "b.json", "below/c,d.yml"), NODES, strict=True))
    for name, content in (files | {"kustomization.yaml": KUSTOMIZATION.encode(), "README.md": b"A: b: c"}).items():
        offline.write(content, name)
    assert [node["name"] for node in offline.json("nodes", *arguments.split())["nodes"]] == list(names)


def test_a_url_is_read_like_a_file(offline):
    offline.write(NODES, "nodes.json")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=offline.directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        found, absent = (
            offline.run("nodes", "-f", f"http://127.0.0.1:{server.server_port}/{name}") for name in ("nodes.json", "x")
        )
        server.shutdown()
    assert (found.stdout, absent.exit_code) == (offline.run("nodes", objects=NODES).stdout, 2)
    assert "/x: HTTP Error 404" in absent.stderr


@pytest.mark.parametrize(
    ("command", "content", "kind"),
    [
        ("nodes", [running("p", 99)], "Node"),
        ("nodes", [objects.node("n1"), running("p", claims=["c"]), allocated("c", "d")], "ResourceSlice"),
        ("usage", [running("p", claims=["c"]), allocated("c", "d")], "ResourceSlice"),
    ],
)
def test_a_dump_that_lacks_a_kind_is_no_sound_cluster(offline, command, content, kind):
    result = offline.run(command, objects=content)
    assert (result.exit_code, f"the files have no {kind}." in result.stderr) == (2, True)


def test_a_yaml_dump_takes_a_few_times_its_size_in_memory():
    content = yaml.safe_dump({"items": [running(f"p{n}", 1) for n in range(300)]}).encode()
    tracemalloc.start()
    (loaded,) = documents.load_manifests(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(loaded["items"]), peak < 12 * len(content)) == (300, True)


@pytest.mark.parametrize("limit", ["MAX_YAML_BYTES", "MAX_YAML_VALUES"])
def test_yaml_past_its_limits_is_refused_with_the_advice_to_use_json(offline, monkeypatch, limit):
    monkeypatch.setattr(documents, limit, 30)
    result = offline.run("nodes", objects=yaml.safe_dump(NODES).encode())
    assert (result.exit_code, "-o json" in result.stderr, offline.run("nodes", objects=NODES).exit_code) == (2, True, 0)
