"""Perdure: an AI agent that finishes what it starts."""

__version__ = "0.1.0"
