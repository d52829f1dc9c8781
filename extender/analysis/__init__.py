"""Answers questions about a snapshot of a cluster. It reads nothing, and prints nothing."""
