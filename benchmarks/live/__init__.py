"""How many streamed conversations one core carries."""
