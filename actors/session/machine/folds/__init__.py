"""The parts of the fold that have a file of their own. Only `fold.py` applies them."""
