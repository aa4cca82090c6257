"""Checkpoint folders: their files, and how they are read, identified, checked, listed and pinned."""
