"""The embedded runtime: its settings, its side of the session interface, and tenants."""
