"""Backup, check, export and import."""
