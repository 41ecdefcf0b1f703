"""Tercet's benchmarks. Its README gives the method, and `python -m benchmarks --help` the options."""
