"""The entry point. Whatever the user can put right ends in one line and exit status 2."""

import importlib
import time

import click

from extender.cli import output
from extender.kube.errors import ApiError
from extender.telemetry import logs
from policy.model.fields import Malformed

STARTED = time.monotonic()
_COMMANDS: tuple[str, ...] = (
    "serve",
    "webhook",
    "explain",
    "pending",
    "nodes",
    "devices",
    "usage",
    "drain-check",
    "doctor",
    "quarantine",
    "release",
)
_COMMANDS += ("scheduler-config", "demo")


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"extender.cli.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        ctx.obj = STARTED
        logs.configure("warning")
        try:
            return super().invoke(ctx)
        except (Malformed, ApiError) as error:
            raise output.Failure(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dra-extender")
def main() -> None:
    """A kube-scheduler extender that counts DRA claims and pod requests in one ledger."""
