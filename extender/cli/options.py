"""Options that several commands take."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

kubeconfig = click.option(
    "--kubeconfig", metavar="FILE", help="Default: $KUBECONFIG, the pod's service account, or ~/.kube/config."
)
policy = click.option("--policy", "policy_file", metavar="FILE", help="The policy file. Default: the presets alone.")
home = click.option(
    "--namespace",
    metavar="NS",
    help="Where the extender keeps its placeholder claims. Default: dra-extender, and the context's namespace.",
)
output = click.option("-o", "--output", "form", type=click.Choice(["table", "json"]), default="table")
_files = click.option(
    "-f",
    "--filename",
    "files",
    metavar="FILE",
    multiple=True,
    help="YAML or JSON to read instead of a cluster or, with --kubeconfig, on top of it. - is standard input.",
)


def source(command: F) -> F:
    """The options of `snapshot.Source`."""
    return _files(kubeconfig(policy(home(command))))
