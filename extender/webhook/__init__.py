"""The mutating admission webhook. It runs in a process of its own, and watches no pods."""
