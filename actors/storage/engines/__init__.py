"""The SQL engines: SQLite, PostgreSQL and a host's driver."""
