"""Which devices a claim will get, what they are worth, and whether they work."""
