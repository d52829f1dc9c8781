"""Inputs made from public reports and from drivers' own examples. Each file has a line that says what it expects.

run        the command, to which the file is given. A policy that it names is beside the cases.
exit       the exit code, or a list of those that are right
mentions   text that the output has, both as a table and as JSON
json       dotted paths in the output, each with its value
any other  a value that every node in the output has; `devices` lists only the devices' names
"""

import json
import re

import pytest

from tests.support.builders import DATA

FIELD = DATA / "field"


def at(value, path):
    for step in path.split("."):
        value = value[int(step) if isinstance(value, list) else step]
    return value


@pytest.mark.parametrize("path", sorted(FIELD.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_case_gives_what_it_expects(offline, path):
    expected = json.loads(re.search(r"^# expect: (.*)", path.read_text(), re.MULTILINE)[1])
    command = [FIELD / word if word.endswith(".policy") else word for word in expected.pop("run").split()]
    table, result = (offline.run(*command, "-f", path, *output) for output in ((), ("-o", "json")))

    codes = expected.pop("exit")
    assert table.exit_code == result.exit_code
    assert result.exit_code in (codes if isinstance(codes, list) else [codes]), result.output
    if mention := expected.pop("mentions", None):
        assert mention in table.output
        assert mention in result.output
    for key, value in expected.pop("json", {}).items():
        assert at(json.loads(result.stdout), key) == value, key
    for key, value in expected.items():
        found = [node[key] for node in json.loads(result.stdout)["nodes"]]
        if key == "devices":
            found = [[device["device"] for device in devices] for devices in found]
        assert found
        assert found == [value] * len(found), key
