"""`demo`: the problem and the cure, on a real control plane."""

import asyncio
import json
import shlex
import signal
import sys
from contextlib import suppress

import click

from extender.cli import output
from extender.verbs import configuration


@click.command("demo")
@click.option("--keep", is_flag=True, help="Leave the cluster running until Ctrl-C, to look around with kubectl.")
@click.option("--kubernetes-version", "version", default="1.34", show_default=True)
@click.option("--feature-gates", "gates", default="", metavar="GATE=true,...", help="For every component.")
def command(keep: bool, version: str, gates: str) -> None:
    """Run a burst of pods with and without the extender, fail a GPU, preempt, start gangs, and try the webhook."""
    try:
        from extender.sandbox import acts, objects, plane
        from extender.sandbox.binaries import SandboxError
    except ImportError as error:
        advice = 'install this project with its sandbox extra, as in: pip install ".[sandbox]"'
        raise output.Failure(f"the demo needs the package {error.name}: {advice}") from None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _repeat_lost_interrupt
    try:
        # The gate lets the demo play a kubelet that reports on its devices. It is on by default from 1.36.
        with plane.Sandbox(
            version, f"ResourceHealthStatus=true,{gates}".rstrip(","), (), ("deployment", "replicaset")
        ) as sandbox:
            output.say("Started etcd, kube-apiserver and kube-controller-manager on loopback.")
            policy = sandbox.write("policy.json", json.dumps(acts.POLICY))
            extender, webhook = sandbox.start_extender("--policy", policy), sandbox.start_webhook()
            sandbox.start_scheduler(configuration.scheduler(acts.STOCK, [], leader_elect=False))
            extender.wait_until_ready()
            ours = configuration.scheduler(acts.OURS, [configuration.extender(extender.url)], leader_elect=False)
            sandbox.start_scheduler(ours)
            output.say("Started a stock kube-scheduler, and another that calls dra-extender.")
            webhook.wait_until_ready()
            hook = objects.webhook_configuration("dra-extender", webhook.url, sandbox.ca.read_bytes(), acts.MIRRORED)
            asyncio.run(acts.perform(str(sandbox.kubeconfig), output.say, output.print_table, hook))
            if keep:
                output.say()
                output.say("The cluster is still running. In another terminal:")
                output.say(f"  export KUBECONFIG={shlex.quote(str(sandbox.kubeconfig))}")
                output.say(f"  {shlex.quote(str(sandbox.bin / 'kubectl'))} get pods -o wide")
                output.say(f"  {shlex.quote(sys.executable)} -m extender nodes")
                output.say("Press Ctrl-C to stop it.")
                with suppress(KeyboardInterrupt):
                    signal.pause()
    except SandboxError as error:
        raise output.Failure(str(error)) from None
    except KeyboardInterrupt:
        output.say("Stopped, and cleaned up.")
        raise SystemExit(130) from None


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that strikes in a fork hook or a finalizer."""
    if lost.exc_type is KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    else:
        sys.__unraisablehook__(lost)
