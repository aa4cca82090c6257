"""Runs onsave's callbacks under ms-swift."""
