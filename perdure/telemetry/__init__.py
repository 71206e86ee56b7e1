"""Metrics and traces. They hold names of models and tools, ids, counts and times, and never content."""
