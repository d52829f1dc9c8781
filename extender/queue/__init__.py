"""Pending pods: unschedulable, nominated, refused and in flight. `PendingPods` is the one writer of their state."""
