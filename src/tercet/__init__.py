"""Tercet: an actor runtime on Trio for durable LLM agent sessions, for Trio, asyncio and blocking code.

Names load on first use, so that a client does not import the stores, nor an embedded runtime the gateway.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
for _submodule in ("actors", "blocking", "supervision", "testing"):
    __all__.remove(_submodule)  # `import *` is not to load them.
