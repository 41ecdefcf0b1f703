"""Tools for testing agents: a scripted model, crashes at every commit, and the contract of a model."""

from tercet.models.model import Call
from tercet.testing.contract import check_model
from tercet.testing.crashes import crash_everywhere
from tercet.testing.scripted import ScriptedModel

__all__ = ["Call", "ScriptedModel", "check_model", "crash_everywhere"]
