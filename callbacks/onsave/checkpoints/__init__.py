"""Checkpoint folders: their layouts, and how they are written, checked, pinned and exported."""
