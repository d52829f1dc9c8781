"""`usage`: what each namespace's pods request and claim, against its quotas."""

from typing import Any

import click

from extender.analysis import usage
from extender.analysis.snapshot import Wanted
from extender.cli import options, output
from extender.cli.snapshot import Source
from policy.model import kinds
from policy.model.fields import Json
from policy.model.matching import Selector


@click.command("usage")
@click.argument("names", metavar="[NAMESPACE]...", nargs=-1)
@options.source
@options.scope
@options.selector("Only pods with these labels. Quotas still count all.")
@options.output
def command(names: tuple[str, ...], selector: Selector, form: str, **source: Any) -> None:
    """Show each namespace's requested and claimed resources and devices, against its quotas.

    Only pods that have a node count. Here --namespace is the same as -n.
    """
    origin = Source(**source)
    wanted = {*names, *filter(None, [origin.scope, origin.namespace])}
    origin = origin._replace(scope=min(wanted) if len(wanted) == 1 else None, namespace=None)
    reading = origin.read(Wanted([kinds.QUOTA], partial=True, counts_quota=True, in_files=[kinds.SLICE]))
    report = {
        "namespaces": usage.by_namespace(reading.cluster, wanted, selector),
        "forbidden": reading.forbidden,
        "policy": reading.policy,
    }
    output.print_report(report, form, _print)


def _print(report: Json, wide: bool) -> None:
    rows = []
    for namespace in report["namespaces"]:
        lines = {name: list(amounts.values()) for name, amounts in namespace["resources"].items()}
        lines |= {f"devices/{driver}": ["0", str(n), str(n)] for driver, n in namespace["devices"].items()}
        lines |= {q["resource"]: ["", "", q["used"]] for q in namespace["quotas"] if q["resource"] not in lines}
        for resource, amounts in lines.items():
            quotas = [
                "{name}: {used} of {hard}".format(**line) + (" EXCEEDED" if line["exceeded"] else "")
                for line in namespace["quotas"]
                if line["resource"] == resource
            ]
            rows.append((namespace["name"], resource, *amounts, *([str(namespace["pods"])] if wide else []), quotas))
    headers = ("NAMESPACE", "RESOURCE", "REQUESTED", "CLAIMED", "TOTAL", *(["PODS"] if wide else []), "QUOTA")
    output.print_table(headers, rows)
    output.note()
    if report["forbidden"]:
        output.note(f"You may not list {', '.join(report['forbidden'])} across the cluster.")
        output.note("So this is one namespace, and its claims count as dra-extender recorded them on its pods.")
