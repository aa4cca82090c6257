"""Checkpoint folders: their files, and how they are saved, checked, listed, pinned, restored and exported."""
