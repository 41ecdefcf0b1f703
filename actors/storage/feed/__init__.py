"""The feed: `notices.py` writes what commits have to tell, and `taking.py` hands it out."""
