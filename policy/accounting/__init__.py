"""What a pod costs: claim charges, status entries, its footprint and its quota."""
