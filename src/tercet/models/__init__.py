"""Models: what Tercet asks of one, and how a name becomes one."""
