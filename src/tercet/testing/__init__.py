"""Tools for testing agents: a scripted model, crashes at every commit, and the contract of a model."""

from typing import TYPE_CHECKING

from tercet.models.model import Call
from tercet.testing.scripted import ScriptedModel

if TYPE_CHECKING:
    from tercet.testing.contract import check_model
    from tercet.testing.crashes import crash_everywhere
else:
    import lazy_loader

    # A program that only scripts a model need not load an HTTP server.
    __getattr__, _, _ = lazy_loader.attach(__name__, [], {"contract": ["check_model"], "crashes": ["crash_everywhere"]})

__all__ = ["Call", "ScriptedModel", "check_model", "crash_everywhere"]
