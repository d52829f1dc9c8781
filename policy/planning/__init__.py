"""Workloads, victims and plans: the one solver, and its uses."""
