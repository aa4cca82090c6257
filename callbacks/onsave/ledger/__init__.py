"""A run's records on disk, under `<output_dir>/_onsave/`."""
