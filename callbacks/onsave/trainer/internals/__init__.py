"""Every use of a private name of the Trainer or of trl is in this package."""
