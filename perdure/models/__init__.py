"""Talking to model providers."""
