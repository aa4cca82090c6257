"""Runs onsave's callbacks under axolotl."""
