"""Makes a model that `from_pretrained` loads: from one checkpoint (`model`), or from several (`combine`)."""
