"""The one way into the ledger: a checkpoint, or a model that the user names, becomes a recorded save."""
