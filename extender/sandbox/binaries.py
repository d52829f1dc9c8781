"""Finds the control plane's programs, installing them from conda-forge the first time."""

import asyncio
import fcntl
import os
import re
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
import rattler

DEFAULT_VERSION = "1.34"
_PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager")


class SandboxError(Exception):
    """The sandbox cannot be installed or started, or did not do what was waited for."""


def control_plane(version: str) -> Path:
    """The directory that holds the programs. $KUBEBUILDER_ASSETS, if set, decides the version."""
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        if missing := [name for name in _PROGRAMS if not (Path(assets) / name).is_file()]:
            raise SandboxError(f"KUBEBUILDER_ASSETS ({assets}) lacks {', '.join(missing)}: add them, or unset it")
        return Path(assets)
    if not re.fullmatch(r"1\.[0-9]+(\.[0-9]+)?", version):
        raise SandboxError(f"{version!r} is not a Kubernetes version such as {DEFAULT_VERSION}")
    specs = [f"kubernetes-server={version}", f"kubernetes-client={version}", "etcd"]
    return install(f"kubernetes-{version}", specs)


def install(name: str, specs: Sequence[str]) -> Path:
    """Installs conda-forge packages into the user's cache, once, and returns their `bin`."""
    prefix = platformdirs.user_cache_path("dra-extender", ensure_exists=True) / name
    done = prefix / ".complete"
    with (prefix.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"Installing {' '.join(specs)} from conda-forge into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                with ThreadPoolExecutor(1) as thread:  # The caller may already be inside an event loop.
                    thread.submit(asyncio.run, _install(specs, prefix)).result()
            except Exception as error:  # rattler's errors share no base class.
                raise SandboxError(f"cannot install {specs[0]} from conda-forge: {error}") from None
            done.touch()
    return prefix / "bin"


async def _install(specs: Sequence[str], prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=True)
