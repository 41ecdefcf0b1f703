"""A package, so that its browser closes before other tests need the thread for an event loop of their own."""
