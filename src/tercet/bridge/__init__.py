"""The bridge between Trio, where the actors are, and asyncio in another thread. A Trio host never crosses it."""
