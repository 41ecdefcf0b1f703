"""The HTTP protocols of model providers."""
