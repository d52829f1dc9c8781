"""Keeps the names of earlier releases working. `table` lists them, and `aliases` applies it as modules load."""
