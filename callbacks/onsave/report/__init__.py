"""A run's records, shown to people."""
