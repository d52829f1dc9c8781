import json

import pytest
from click.testing import CliRunner

from extender.cli.main import main


class Offline:
    """Runs commands on objects that it writes to files."""

    def __init__(self, directory):
        self.directory = directory

    def write(self, content, name="objects.json"):
        path = self.directory / name
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return str(path)

    def run(self, *args, objects=None, policy=None):
        args += ("-f", self.write(objects)) if objects is not None else ()
        if policy is not None:
            args += (
                "--policy",
                self.write(policy if isinstance(policy, bytes) else {"version": 1, **policy}, "policy"),
            )
        return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)

    def json(self, *args, **inputs):
        result = self.run(*args, "-o", "json", **inputs)
        assert result.exit_code in (0, 1), result.output
        return json.loads(result.stdout)

    def explain(self, *objects, pod="subject", policy=None):
        """The verdict on the first node."""
        return self.json("explain", pod, objects=objects, policy=policy)["nodes"][0]


@pytest.fixture
def offline(tmp_path):
    return Offline(tmp_path)
