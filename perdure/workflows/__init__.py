"""Decisions only. Nothing here reads settings, the store or the clock of the machine."""
