"""Inputs made from public reports and from drivers' own examples. Each file says what it expects."""

import json
import re

import pytest

from tests.support.builders import DATA

CASES = sorted((DATA / "field").glob("*.yaml"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_case_gives_what_it_expects(offline, path):
    expected = json.loads(re.search(r"^# expect: (.*)", path.read_text(), re.MULTILINE)[1])
    result = offline.run(*expected.pop("run").split(), "-f", path, "-o", "json")
    nodes = json.loads(result.stdout)["nodes"] if result.exit_code < 2 else [{}]
    for node in nodes:
        found = {
            "exit": result.exit_code,
            "reason": node.get("reason"),
            "overcommitted": node.get("overcommitted"),
            "devices": [device["device"] for device in node["devices"]] if "fits" in node else None,
            "mentions": expected.get("mentions", "") in node.get("message", "") and expected.get("mentions"),
        }
        assert {key: found[key] for key in expected} == expected
    assert nodes
