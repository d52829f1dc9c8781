"""`serve`: its options. `service` runs it."""

import ipaddress
import socket
from pathlib import Path

import click
import uvloop

from extender.cli import files, options, running, service
from extender.cli.options import Address
from extender.cli.service import Settings
from extender.telemetry import logs
from extender.tls import TlsFiles
from extender.verbs.bind import DEFAULT_TIMEOUT_SECONDS


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@click.command("serve")
@options.kubeconfig
@options.context
@options.policy
@click.option(
    "--listen", default="127.0.0.1:8888", show_default=True, callback=options.address, help="Verbs and probes."
)
@options.metrics_listen
@click.option("--namespace", metavar="NS", help="For placeholder claims. Default: the pod's own, or the context's.")
@click.option(
    "--scheduler-name",
    "schedulers",
    metavar="NAME",
    multiple=True,
    help="A profile of the scheduler that calls us. Default: dra-extender. Others are learned from its calls.",
)
@click.option(
    "--scheduler-timeout",
    metavar="SECONDS",
    type=click.FloatRange(15, 3600),
    default=DEFAULT_TIMEOUT_SECONDS,
    show_default=True,
    help="The httpTimeout that the scheduler has for us. A gang's members must all reach bind 10 s before it.",
)
@click.option("--observe", is_flag=True, help="Pass every node, write only Bindings, and report what would be refused.")
@click.option(
    "--follow-lease",
    metavar="NS/NAME",
    type=options.lease,
    help="Act only while our scheduler holds this Lease.",
)
@click.option(
    "--ready-lease",
    metavar="NS/NAME",
    type=options.lease,
    help="Renew this Lease while we lead and are ready, for the webhook's --scheduler-lease.",
)
@click.option("--identity", metavar="HOSTNAME", help="Our scheduler's host name. Default: this host's.")
@click.option("--tls-cert", type=options.FILE, help="The certificate with which to serve verbs.")
@click.option("--tls-key", type=options.FILE, help="Its key.")
@click.option("--tls-client-ca", type=options.FILE, help="Only clients that this CA signed may call.")
@click.option(
    "--insecure-listen",
    is_flag=True,
    help="Serve verbs beyond loopback without TLS: anyone can bind any pod.",
)
@options.log_level
@click.pass_obj
def command(
    started: float,
    /,
    kubeconfig: str | None,
    policy_file: str | None,
    listen: Address,
    metrics_listen: Address,
    namespace: str | None,
    observe: bool,
    follow_lease: tuple[str, str] | None,
    identity: str | None,
    insecure_listen: bool,
    log_level: str,
    context: str | None = None,
    ready_lease: tuple[str, str] | None = None,
    schedulers: tuple[str, ...] = (),
    scheduler_timeout: float = DEFAULT_TIMEOUT_SECONDS,
    **tls: Path | None,
) -> None:
    """Answer a kube-scheduler's filter, prioritize, bind and preempt calls."""
    paths = [path for option in ("tls_cert", "tls_key", "tls_client_ca") if (path := tls[option])]
    if len(paths) not in (0, 3):
        raise click.UsageError("--tls-cert, --tls-key and --tls-client-ca go together")
    if not (paths or insecure_listen or _is_loopback(listen.host)):
        raise click.UsageError(
            "whoever reaches --listen can place any pod, so beyond loopback it needs mutual TLS "
            "(--tls-cert, --tls-key and --tls-client-ca) or --insecure-listen"
        )
    if identity and not follow_lease:
        raise click.UsageError("--identity needs --follow-lease")
    if ready_lease and follow_lease in (None, ready_lease):
        raise click.UsageError("--ready-lease needs --follow-lease, with the name of another Lease")
    policy = files.read_policy(policy_file)
    certificates = running.load_certificates(TlsFiles(*paths)) if paths else None
    logs.configure(log_level)
    who = identity or socket.gethostname()
    settings = Settings(
        kubeconfig, policy_file, listen, metrics_listen, namespace, observe, follow_lease, who, certificates, context
    )
    settings = settings._replace(
        ready_lease=ready_lease, schedulers=schedulers or settings.schedulers, scheduler_timeout=scheduler_timeout
    )
    uvloop.run(service.run(settings, policy, started))
