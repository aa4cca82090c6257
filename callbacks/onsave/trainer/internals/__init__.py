"""Every use of a private name of the Trainer is in this package."""
