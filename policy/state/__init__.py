"""The cluster as decisions see it, the holds on it, and scenarios over both."""
