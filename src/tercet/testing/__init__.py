"""Tools for testing agents: a scripted model, and crashes at every commit."""

from tercet.models.model import Call
from tercet.testing.crashes import crash_everywhere
from tercet.testing.scripted import ScriptedModel

__all__ = ["Call", "ScriptedModel", "crash_everywhere"]
