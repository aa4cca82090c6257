"""Moves each checkpoint one way: pin, export, publish, submit, score."""
