"""A scripted model behind a real HTTP server, for testing Perdure and things built on it."""

from perdure.testing.script import Reply, Request, Responder, call, calls
from perdure.testing.server import ScriptedModel

__all__ = ["Reply", "Request", "Responder", "ScriptedModel", "call", "calls"]
