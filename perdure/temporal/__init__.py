"""The Temporal server: running the embedded one, and connecting to either kind."""
