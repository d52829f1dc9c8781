"""A waiting pod's phases, and what to do next for it.

`state` is what we know of the pod. `transitions.transition` gives its state after one of the `events`, and
`actions.next_action` says what a controller should do for it. docs/architecture.md draws the phases.
"""
