"""`scheduler-config`: prints a KubeSchedulerConfiguration."""

import click
import yaml

from extender.verbs import configuration
from policy.queue import backoff


@click.command("scheduler-config")
@click.option("--url", default=configuration.DEFAULT_URL, show_default=True, help="Where the extender listens.")
@click.option(
    "--scheduler-name",
    default="default-scheduler",
    show_default=True,
    help="Any other name gets a Lease of its own, in the namespace dra-extender.",
)
@click.option("--weight", type=click.IntRange(1), default=configuration.DEFAULT_WEIGHT, show_default=True)
@click.option("--kubeconfig", metavar="FILE", help="The scheduler's own, if it does not run in a pod.")
@click.option("--leader-elect/--no-leader-elect", default=True, show_default=True)
@click.option("--tls-ca", metavar="FILE", help="The CA that signed the extender's certificate.")
@click.option("--tls-cert", metavar="FILE", help="The scheduler's client certificate.")
@click.option("--tls-key", metavar="FILE", help="Its key.")
def command(
    url: str, scheduler_name: str, weight: int, kubeconfig: str | None, leader_elect: bool, **tls: str | None
) -> None:
    """Print a kube-scheduler configuration that uses the extender."""
    if not url.startswith(("http://", "https://")):
        raise click.UsageError("--url must start with http:// or https://")
    # Without a CA the scheduler would silently skip verification.
    if {bool(path) for path in tls.values()} != {url.startswith("https://")}:
        raise click.UsageError("an https:// URL, --tls-ca, --tls-cert and --tls-key go together")
    files = {f"{option.removeprefix('tls_')}File": path for option, path in tls.items() if path}
    extender = configuration.extender(url.rstrip("/"), weight, files)
    document = configuration.scheduler(scheduler_name, [extender], kubeconfig, leader_elect)
    click.echo(f"# Run kube-scheduler with --feature-gates={backoff.FEATURE_GATES}, so that waiting pods rest.")
    click.echo(yaml.safe_dump(document, sort_keys=False), nl=False)
