"""Options that several commands take."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SUBDOMAIN = r"(?=[^/]{1,253}(/|$))[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_QUALIFIED = rf"({_SUBDOMAIN}/)?[A-Za-z0-9]([-._A-Za-z0-9]{{0,61}}[A-Za-z0-9])?"


class Address(NamedTuple):
    """Where to listen. A host of None means every interface."""

    host: str | None
    port: int


def address(context: click.Context, option: click.Parameter, value: str) -> Address:
    host, colon, port = value.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise click.BadParameter("expected [HOST]:PORT")
    return Address(host.strip("[]") or None, int(port))


def check_name(option: str, value: str, qualified: bool = False) -> None:
    """For values that go into pods, where a bad one would make the API server refuse them all."""
    if value and not re.fullmatch(_QUALIFIED if qualified else _SUBDOMAIN, value):
        raise click.BadParameter("Kubernetes would refuse this name", param_hint=option)


metrics_listen = click.option(
    "--metrics-listen", default=":8889", show_default=True, callback=address, help="Metrics and probes."
)
log_level = click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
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
