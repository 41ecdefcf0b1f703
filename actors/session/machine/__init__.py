"""A session's policy: its state, commands, rules, fold and outcomes. Nothing here does I/O."""
