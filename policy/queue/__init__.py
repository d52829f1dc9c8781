"""A waiting workload's phases, and what to do next for it. docs/architecture.md draws the phases."""
