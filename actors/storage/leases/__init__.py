"""Who may write: the lock on a data directory, and the leases of nodes that share a database."""
