"""What the webhook does to a new pod: mirrors its claims into pod-level requests, and routes it."""
