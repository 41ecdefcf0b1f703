"""Confines a session's commands with bubblewrap, and its file tools to the same bounds."""
