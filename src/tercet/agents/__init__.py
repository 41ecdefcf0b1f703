"""Agents, and the Location that they run against: their tools, permissions and context."""
