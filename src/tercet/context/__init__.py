"""System Context: what a model is told about the world."""
