"""Options that several commands take."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from extender.cache.cluster import Cluster
from policy.model import label_selectors, matching
from policy.model.fields import Malformed
from policy.model.matching import Selector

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


def lease(value: str) -> tuple[str, str]:
    namespace, _, name = value.partition("/")
    if not (re.fullmatch(_SUBDOMAIN, namespace) and re.fullmatch(_SUBDOMAIN, name)):
        raise ValueError("expected NAMESPACE/NAME")
    return namespace, name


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
policy = click.option(
    "--policy",
    "policy_file",
    metavar="FILE",
    help="The policy file. Default: the presets or, except for serve and webhook, the cluster's installed one.",
)
home = click.option(
    "--namespace",
    metavar="NS",
    help="The extender's own, which holds its policy and placeholder claims. Default: where it is installed.",
)
only_home = click.option(
    "-n", "--namespace", metavar="NS", help="The extender's own namespace. Default: where it is installed."
)
context = click.option("--context", metavar="NAME", help="The kubeconfig's context. Default: its current one.")
scope = click.option(
    "-n", "scope", metavar="NS", help="The namespace to look in, and that of files' objects that name none."
)
_files = click.option(
    "-f",
    "--filename",
    "files",
    metavar="FILE",
    multiple=True,
    help="YAML or JSON to read instead of a cluster, or on top of one that you name: "
    "files, directories or URLs, as for kubectl. - is standard input.",
)
_recursive = click.option("-R", "--recursive", is_flag=True, help="Also read the subdirectories of those in -f.")


def source(command: F) -> F:
    """The options of `snapshot.Source`."""
    return _files(_recursive(kubeconfig(context(policy(home(command))))))


def devices_of_nodes(command: F) -> F:
    nodes = click.option("--node", "nodes", metavar="NAME", multiple=True, help="All the devices of this node.")
    return nodes(click.option("--driver", metavar="NAME", help="With --node, only this driver's.")(command))


def output(command: F) -> F:
    """Gives the command `form`. The table's own options go straight to `print_table`."""
    formats = click.Choice(["table", "wide", "json", "yaml"])
    form = click.option("-o", "--output", "form", type=formats, default="table")
    headers = click.option("--no-headers", is_flag=True, expose_value=False, callback=_keep, help="Print only rows.")
    order = click.option(
        "--sort-by", metavar="[-]COLUMN", expose_value=False, callback=_keep, help="Sort the rows. - reverses."
    )
    return form(headers(order(command)))


def selector(meaning: str) -> Callable[[F], F]:
    return click.option(
        "-l",
        "--selector",
        default="",
        metavar="LABELS",
        callback=lambda _, __, v: label_selectors.parse(v),
        help=meaning,
    )


def chosen_nodes(cluster: Cluster, names: Collection[str], labels: Selector) -> list[str]:
    """With no names, all that have the labels."""
    node_infos = cluster.ledger.node_infos
    if unknown := [name for name in names if name not in node_infos]:
        raise Malformed(f"there is no node {unknown[0]}")
    return [name for name in sorted(set(names or node_infos)) if matching.selects(labels, node_infos[name].node.labels)]


def _keep(context: click.Context, option: click.Parameter, value: object) -> None:
    context.meta[str(option.name)] = value
