"""Waiting workloads, and pods that are refused or in flight. `PendingWorkloads` is the one writer of their state."""
