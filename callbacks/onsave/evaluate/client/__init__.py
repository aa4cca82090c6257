"""The client between a harness and an engine: templates, tokens, decoding, seeds, reasoning and cut-offs."""
