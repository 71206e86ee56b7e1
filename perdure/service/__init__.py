"""The long-running processes: `perdure serve` and `perdure worker`."""
