"""Workspaces: where the built-in tools find files and run commands."""
