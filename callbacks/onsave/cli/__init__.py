"""The `onsave` command."""
