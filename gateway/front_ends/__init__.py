"""Other people's protocols, each as a translation over `Sessions` with no state of its own."""
