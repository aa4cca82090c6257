"""The work that needs a whole model in memory: loading it as it was trained, and merging its adapter."""
