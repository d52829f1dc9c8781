"""Decides. Pure: no I/O, clock, asyncio or Kubernetes client."""

from policy.compat import aliases

aliases.install()
