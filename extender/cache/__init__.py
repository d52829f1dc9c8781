"""The cluster as we know it. One event loop owns it, so nothing here locks or awaits."""
