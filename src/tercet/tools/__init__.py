"""Tools: functions, the built-in ones and MCP servers."""
