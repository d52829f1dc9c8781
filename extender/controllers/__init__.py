"""Background work, done only while this replica leads."""
