"""Renders the Helm chart. Run as a module, it writes the files that are generated."""

import json
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import yaml

from extender.sandbox import binaries
from policy.config import json_schema

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "manifests"
SCHEMA = MANIFESTS / "chart/values.schema.json"
CONFIGURATION = "zz-dra-extender"
WEBHOOK = ("dra-extender-webhook", CONFIGURATION)
HEADER = "# Rendered from manifests/chart by `make manifests`. Set its images before applying it.\n"


def tool(name, spec=None):
    return binaries.install(name, [spec or name]) / name


def helm():
    return tool("helm", "kubernetes-helm")


def render_text(*settings, version="v1.34.3", flags=("--no-hooks",)):
    command = [helm(), "template", "dra-extender", MANIFESTS / "chart", "--namespace=dra-extender", *flags]
    command += [f"--kube-version={version}", "--set=createNamespace=true", *(f"--set={s}" for s in settings)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def render(*settings, **options):
    return load(render_text(*settings, **options))


def values_schema():
    schema = json.loads(SCHEMA.read_text())
    schema["properties"]["policy"] = json_schema.of_policy_file()
    return json.dumps(schema, indent=2) + "\n"


def load(text):
    return [document for document in yaml.safe_load_all(text) if document]


def installed():
    """install.yaml without the webhook, whose Service leads nowhere in a sandbox. Tests start their own."""
    return [obj for obj in load((MANIFESTS / "install.yaml").read_text()) if obj["metadata"]["name"] not in WEBHOOK]


def only(objects, kind):
    (found,) = (obj for obj in objects if obj["kind"] == kind)
    return found


def named(objects, kind, name="dra-extender"):
    return only([obj for obj in objects if obj["metadata"]["name"] == name], kind)


if __name__ == "__main__":
    SCHEMA.write_text(values_schema())
    (MANIFESTS / "install.yaml").write_text(HEADER + render_text())
    static = MANIFESTS / "self-managed" / "dra-extender.yaml"
    static.write_text(
        re.sub("image: dra-extender:.*", f"image: dra-extender:{version('dra-extender')}", static.read_text())
    )
