"""`make loadtest`: starts a sandbox and an extender, and runs the locustfile against them."""

import os
import subprocess
import sys
from pathlib import Path

import click

from loadtest.generator import Generator
from loadtest.rig import Rig


@click.command()
@click.option("--nodes", type=click.IntRange(1), default=60, show_default=True)
@click.option("--users", type=click.IntRange(1), default=8, show_default=True, help="Schedulers that race.")
@click.option("--seconds", type=click.IntRange(1), default=60, show_default=True)
@click.option("--noop", is_flag=True, help="Aim at the no-op extender, which overcommits and so fails.")
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), default="build/loadtest.html", show_default=True
)
def main(nodes: int, users: int, seconds: int, noop: bool, report: Path) -> None:
    """Exits 1 on any overcommit or failed call."""
    report.parent.mkdir(parents=True, exist_ok=True)
    with Rig(Generator(nodes).hardware()) as rig:
        extender = rig.start_noop() if noop else rig.start_ours()
        settings = {"NODES": nodes, "SERVER": rig.url, "CA": rig.ca, "TOKEN": rig.token}
        # In a process of its own, as importing locust patches the standard library.
        argv = [sys.executable, "-m", "locust", f"--locustfile={Path(__file__).with_name('locustfile.py')}"]
        argv += ["--headless", "--only-summary", f"--host={extender.url}", f"--html={report}", "--stop-timeout=10"]
        argv += [f"--users={users}", f"--spawn-rate={users}", f"--run-time={seconds}s"]
        finished = subprocess.run(argv, env=os.environ | {f"LOADTEST_{k}": str(v) for k, v in settings.items()})
    raise SystemExit(finished.returncode)


if __name__ == "__main__":
    main()
