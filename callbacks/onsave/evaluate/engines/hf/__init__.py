"""`backend: hf`: the engine on transformers, in the environment of training."""
