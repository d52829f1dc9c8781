"""The verdict on a pod and a node, its score, and whom to evict."""
