"""Checks that a revision will compute what the model in training computes. Start at `comparison.py`."""
