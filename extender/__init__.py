"""Acts: serves the scheduler, follows the API server and writes to it."""
