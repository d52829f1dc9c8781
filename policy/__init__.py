"""Decides. Pure: no I/O, clock, asyncio or Kubernetes client."""
